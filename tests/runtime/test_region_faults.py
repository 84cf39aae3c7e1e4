"""A fit by regions keeps what it has built, whatever is interrupted, killed or damaged."""

from collections import Counter

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

from krr_dask import KernelRidge
from krr_dask._solvers.exact.regions import layout, preconditioner, vectors
from tests.reference import field
from tests.runtime.kills import Kills
from tests.runtime.test_cluster import LOOPBACK
from tests.runtime.test_resume import Recorder
from tests.spatial.test_regions import MATERN, REGIONS, kept  # noqa: F401

pytestmark = pytest.mark.heavy
X, Y = field(1600)
SETTINGS = {"alpha": 0.01, "fit_intercept": True, "tol": 1e-8} | MATERN
#: A function that runs in each part of the fit, and the call of it at which a process is killed.
STEPS = {
    "regions": ("_solvers.exact.regions.layout", "_outline", 2),
    "inverses": ("_solvers.exact.regions.preconditioner", "neighbors_by_gaps", 2),
    "products": ("_solvers.exact.regions.products", "column_dots", 9),
    "steps": ("_solvers.exact.regions.vectors", "column_dots", 120),
}


def model(**settings):
    return KernelRidge(**SETTINGS | REGIONS | settings)


@pytest.fixture(scope="module")
def expected():
    return KernelRidge(solver="dense", **SETTINGS).fit(X, Y).predict(X)


@pytest.fixture
def calls(monkeypatch):
    """Counts the regions and inverses that are built, and the regions' steps."""
    counts = Counter()
    for module, name in ((layout, "_region"), (preconditioner, "_inverse"), (vectors, "stepped")):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, _f=function, _n=name, **k: counts.update([_n]) or _f(*a, **k))
    return counts


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr("krr_dask._solvers.exact.regions.iteration._CHECKPOINT_SPACING", 0)
    return Recorder(monkeypatch)


def interrupted(recorder, work):
    recorder.stop_at("region-cg", 4)
    with pytest.raises(KeyboardInterrupt):
        model(work_dir=work).fit(X, Y)


@pytest.mark.usefixtures("kept")
def test_it_resumes_from_every_checkpoint_and_repeats_no_work(tmp_path, recorder, calls):
    whole = model(work_dir=tmp_path).fit(X, Y)
    checkpoints, work = len(recorder.names), calls.copy()
    calls.clear()
    for _ in range(checkpoints):
        recorder.stop = lambda: True
        with pytest.raises(KeyboardInterrupt):
            model(work_dir=tmp_path).fit(X, Y)
    np.testing.assert_array_equal(model(work_dir=tmp_path).fit(X, Y).dual_coef_, whole.dual_coef_)
    assert calls == work and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("pattern", "rebuilt"),
    [("rows/1.npz", {"_region": 1}), ("inverse0/2.npz", {"_inverse": 1}), ("vectors/*/0.npz", {})],
)
def test_only_damaged_files_are_made_again(tmp_path, recorder, calls, expected, pattern, rebuilt):
    interrupted(recorder, tmp_path)
    files = list(tmp_path.rglob(pattern))
    for file in files:
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
    calls.clear()
    np.testing.assert_allclose(model(work_dir=tmp_path).fit(X, Y).predict(X), expected, atol=1e-6)
    del calls["stepped"]
    assert files and calls == rebuilt


def test_it_resumes_with_another_size_of_region(tmp_path, recorder, calls, expected, monkeypatch):
    interrupted(recorder, tmp_path)
    monkeypatch.setattr("krr_dask._solvers.exact.regions.plan._region_count", lambda *_: 7)
    calls.clear()
    np.testing.assert_allclose(model(work_dir=tmp_path).fit(X, Y).predict(X), expected, atol=1e-6)
    assert calls.keys() == {"stepped"}


@pytest.mark.slow
def test_the_driver_is_killed_in_each_step(tmp_path, expected):
    fitted = Kills(STEPS, tmp_path).fit_through_them(model(work_dir=tmp_path / "work"), X, Y)
    np.testing.assert_allclose(fitted.predict(X), expected, atol=1e-6)


@pytest.mark.slow
def test_a_worker_is_killed_in_each_step(tmp_path, expected):
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as cluster, Client(cluster) as client:
        client.register_plugin(kills := Kills(STEPS, tmp_path))
        fitted = model().fit(da.from_array(X, chunks=(500, -1)), Y)
        assert kills.have_all_happened
    np.testing.assert_allclose(fitted.predict(X), expected, atol=1e-6)
