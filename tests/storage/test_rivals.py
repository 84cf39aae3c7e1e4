"""Two writers at one place get a right answer each, and a dead one holds nobody up."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from krr_dask import KernelRegressor, KernelRidge, load_model
from krr_dask._data.location import Location
from krr_dask._runtime import claim
from krr_dask._runtime.journal import Journal
from tests.reference import smooth_data

X, Y = smooth_data(200)


def together(*calls):
    barrier = threading.Barrier(len(calls))

    def start(call):
        barrier.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(start, calls))


@pytest.fixture
def no_watching(monkeypatch):
    """Fails a run that takes a claim for another host's."""
    monkeypatch.setattr(claim._log, "info", lambda text, *_, **__: "another host" not in text or pytest.fail(text))


def test_a_claim_admits_one_at_a_time(tmp_path):
    folder, inside, most = Location.of(tmp_path / "f"), [], []

    def enter():
        for _ in range(5):
            with claim.Claim(folder, wait=True):
                inside.append(1)
                time.sleep(0.003)
                most.append(len(inside))
                inside.pop()
            folder.remove_if_empty()

    together(*[enter] * 4)
    assert most == [1] * 20


def test_threads_that_save_to_one_path_leave_one_whole_model(tmp_path):
    models = {alpha: KernelRidge(alpha, kernel="rbf").fit(X, Y) for alpha in (1, 2, 3)}
    for name in "aabb":  # a first save, then a replacement
        together(*(lambda model=model, name=name: model.save(tmp_path / name) for model in models.values()))
        found = load_model(tmp_path / name)
        np.testing.assert_array_equal(found.dual_coef_, models[found.alpha].dual_coef_)
        assert len(list((tmp_path / name).iterdir())) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


SAVER = """
import sys
from krr_dask import load_model
model = load_model(sys.argv[1])
print(flush=True)
for _ in range(8):
    model.save(sys.argv[1])
"""


def test_processes_that_save_and_load_at_one_path_see_whole_models(tmp_path):
    model = KernelRidge(kernel="rbf").fit(X, Y)
    model.save(tmp_path / "m")
    with subprocess.Popen([sys.executable, "-c", SAVER, tmp_path / "m"], stdout=subprocess.PIPE) as rival:
        rival.stdout.readline()
        while rival.poll() is None:
            model.save(tmp_path / "m")
            for _ in range(5):
                np.testing.assert_array_equal(load_model(tmp_path / "m").dual_coef_, model.dual_coef_)
    assert rival.returncode == 0
    assert len(list((tmp_path / "m").iterdir())) == 2


def test_equal_fits_in_one_work_dir_each_get_the_answer(tmp_path, monkeypatch):
    record = Journal.record
    monkeypatch.setattr(Journal, "record", lambda journal, *state: (record(journal, *state), journal.flush()))
    settings = {"kernel": "rbf", "solver": "cg", "tiles": "zarr", "block_size": 40, "tol": 1e-10}
    expected = KernelRidge(kernel="rbf").fit(X, Y).dual_coef_
    for _ in range(2):
        for model in together(*[lambda: KernelRidge(work_dir=tmp_path, **settings).fit(X, Y)] * 3):
            np.testing.assert_allclose(model.dual_coef_, expected, atol=1e-8)
    assert not list(tmp_path.iterdir())


KILLED = """
import os, sys
from krr_dask import KernelRegressor
from krr_dask._runtime.journal import Journal
from tests.reference import smooth_data
record = Journal.record
def dying(journal, name, state):
    record(journal, name, state)
    journal.flush()
    if name.endswith("newton"):
        os.kill(os.getpid(), 9)
Journal.record = dying
KernelRegressor(loss="huber", delta=0.1, work_dir=sys.argv[1]).fit(*smooth_data(200))
"""


def test_a_killed_fit_resumes_at_once(tmp_path, no_watching, request):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=request.config.rootpath).returncode == -9
    assert list(tmp_path.glob("*/.lease-*"))
    model = KernelRegressor(loss="huber", delta=0.1, work_dir=tmp_path).fit(X, Y)
    assert model._model.facts.resumed_from == 1
    assert not list(tmp_path.iterdir())


def test_a_lease_that_a_full_disk_left_empty_holds_nobody_up(space, no_watching):
    space.out.mkdir()
    (space.out / ".lease-000001").touch()
    space.run()
    assert not list(space.out.glob(".*"))
