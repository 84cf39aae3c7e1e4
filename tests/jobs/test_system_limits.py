"""The command as a real process: closed pipes, limits on files, and its peak memory."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from krr_dask import KernelClassifier, KernelRidge
from tests.conftest import houses

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="uses pipes, resource limits and /proc"),
    pytest.mark.slow,
]

IN_TURN = """
import json, sys
from krr_dask._cli import app
for arguments in json.loads(sys.argv[1]):
    assert not app(arguments, standalone_mode=False), arguments
"""


def test_a_closed_pipe_changes_neither_the_work_nor_the_status(space):
    job, model, table = str(space.job()), str(space.out / "model.zarr"), str(space.folder / "houses.csv")
    commands = [
        ["plan", job],
        ["run", job],
        ["inspect", model, "--json"],
        ["predict", model, table, "-o", str(space.folder / "p.csv")],
        ["init", table, "--target", "price", "-o", str(space.folder / "new.yaml")],
    ]
    # Each command gets a pipe of its own, whose reader has left.
    script = IN_TURN.replace(
        "    assert", "    r, w = os.pipe(); os.close(r); os.dup2(w, 1); os.dup2(w, 2)\n    assert"
    )
    assert subprocess.run([sys.executable, "-c", "import os" + script, json.dumps(commands)]).returncode == 0
    assert space.metrics["converged"] and (space.folder / "p.csv").exists()


def test_a_limit_on_file_size_names_the_path_and_the_fix_and_the_rerun_goes_on(space):
    import resource

    space.run()
    houses(3000).to_csv(space.folder / "new.csv", index=False)
    predict = "predict", space.out / "model.zarr", space.folder / "new.csv", "-o", space.folder / "p.csv"
    job, before = space.job(output="second"), resource.getrlimit(resource.RLIMIT_FSIZE)
    for size, command, path in (
        (40, ("run", job), "second"),
        (60_000, predict, "p.csv"),
    ):
        script = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {before[1]}))\n"
        script += "from krr_dask._cli import main; main()"
        result = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True)
        assert result.returncode == 1
        assert f"size is reached at {space.folder / path}" in result.stderr and "ulimit -f" in result.stderr
        assert "Traceback" not in result.stderr
    for command in (("run", job), predict):
        assert "another host" not in space.command(*command)


PEAK = """
import atexit, re
from krr_dask._cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


def peak(*arguments):
    return 1024 * int(subprocess.check_output([sys.executable, "-c", PEAK, *map(os.fspath, arguments)]).split()[-1])


@pytest.mark.parametrize(("outputs", "classifies"), [(500, False), (900, True)])
@pytest.mark.heavy
def test_predicting_many_outputs_keeps_to_the_limit(tmp_path, outputs, classifies):
    random = np.random.default_rng(0)
    X = random.normal(size=(30_000_000 // outputs, 3))
    model = KernelRidge(kernel="rbf").fit(X[:50], random.normal(size=(50, outputs)))
    if classifies:  # fitting this many classes would take minutes
        wide, model = model._model, KernelClassifier().fit(X[:50], np.arange(50) % 3)
        model._model = dataclasses.replace(
            model._model, coefficients=wide.coefficients, intercept=wide.intercept, classes=np.arange(outputs)
        )
    model.save(tmp_path / "m")
    np.save(tmp_path / "X.npy", X)
    out = tmp_path / "p.parquet"
    assert peak("predict", tmp_path / "m", tmp_path / "X.npy", "-o", out, "--memory-limit", "600MB") < 600e6
    last = pq.read_table(out, columns=[f"{'probability' if classifies else 'prediction'}_{outputs - 1}"])[0]
    expected = (model.predict_proba if classifies else model.predict)(X[::97])[:, -1]
    np.testing.assert_allclose(last.to_numpy()[::97], expected, atol=1e-12)


def test_a_parquet_file_whose_index_alone_would_pass_the_limit_is_refused_at_once(space):
    KernelRidge().fit(np.arange(9.0)[:, None], np.ones((9, 2000))).save(space.folder / "m")
    np.save(space.folder / "X.npy", np.zeros((300_000, 1)))
    arguments = space.folder / "m", space.folder / "X.npy", "-o", space.folder / "p.parquet", "--memory-limit", "600MB"
    assert "folder of Parquet files" in space.command("predict", *arguments, status=2)


@pytest.mark.heavy
def test_testing_many_targets_keeps_a_job_to_its_limit(space):
    random = np.random.default_rng(0)
    for name, rows in (("train", 100), ("test", 25_000)):
        np.save(space.folder / f"{name}.npy", random.normal(size=(rows, 3)))
        np.save(space.folder / f"{name}_y.npy", random.normal(size=(rows, 500)).astype(np.float32))
    data = {"train": "train.npy", "target": {"path": "train_y.npy"}, "test_fraction": None}
    data |= {"test": "test.npy", "test_target": "test_y.npy"}
    assert peak("run", space.job(data=data, model={"memory_limit": "600MB"})) < 600e6
    assert (space.metrics["n_test"], len(space.metrics["test"]["per_target"])) == (25_000, 500)
    assert 0.88 < space.metrics["test"]["coverage"] < 0.92
