"""What a call takes for its own when it is told nothing. Files stand in for the kernel's cgroup trees."""

import json
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import dask
import joblib
import psutil
import pytest
from dask.system import CPU_COUNT
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_info, threadpool_limits

from krr_dask import KernelRidge
from krr_dask._data.location import Location
from krr_dask._linalg import threads
from krr_dask._runtime import machine
from krr_dask._runtime.budget import Budget, default_memory
from krr_dask._runtime.opening import open_context
from tests.reference import smooth_data

GB, OWN = 10**9, 10**8
UNLIMITED_V1 = 9223372036854771712
several_cores = pytest.mark.skipif(CPU_COUNT < 2, reason="a limit on one core changes nothing")


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """A machine with 16 GB free, and a function that gives it cgroups."""
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=16 * GB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=OWN))

    def make(membership, files):
        if membership is not None:
            (tmp_path / "membership").write_text(membership)
        for name, content in files.items():
            (tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroup" / name).write_text(f"{content}\n")

    return make


SLURM = "9:memory:/slurm/uid_1/job_7/step_0\n4:cpu,cpuacct:/other\n1:name=systemd:/system.slice\n0::/system.slice\n"
JOB = {
    "memory/memory.limit_in_bytes": UNLIMITED_V1,
    "memory/other/memory.limit_in_bytes": GB,
    "memory/slurm/uid_1/job_7/memory.limit_in_bytes": 2 * GB,
    "memory/slurm/uid_1/job_7/step_0/memory.limit_in_bytes": UNLIMITED_V1,
}
TREES = {
    "slurm": (SLURM, JOB, 2 * GB - OWN),
    "slurm, shared": (SLURM, JOB | {"memory/slurm/uid_1/job_7/memory.stat": f"rss 0\ntotal_rss {GB}"}, GB),
    "docker": ("3:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": 2 * GB}, 2 * GB - OWN),
    "high": ("0::/a/b\n", {"a/b/memory.max": "max", "a/memory.max": 4 * GB, "a/memory.high": 2 * GB}, 2 * GB - OWN),
    "colon": ("0::/pod.slice:cri:abc\n", {"pod.slice:cri:abc/memory.max": 2 * GB}, 2 * GB - OWN),
    "cache": ("0::/\n", {"memory.max": 3 * GB, "memory.stat": f"anon {GB}\nfile {2 * GB}\nshmem {GB}"}, GB),
    "full": ("0::/\n", {"memory.high": OWN // 2}, 0),
    "no membership": (None, {"memory.max": 2 * GB}, 2 * GB - OWN),
    "empty membership": ("", {}, 16 * GB),
    "nothing": (None, {}, 16 * GB),
}


@pytest.mark.parametrize("tree", TREES)
def test_the_default_memory_is_within_every_enclosing_limit(cgroups, tree):
    membership, files, free = TREES[tree]
    cgroups(membership, files)
    assert default_memory() == pytest.approx(0.7 * free)


def test_a_folder_in_memory_offers_only_what_the_budget_leaves(cgroups, tmp_path, monkeypatch):
    cgroups("0::/\n", {"memory.max": 2 * GB + OWN})
    kinds = {"/": "ext4", tmp_path / "ram": "tmpfs", tmp_path / "ram/disk": "xfs"}
    mounts = [SimpleNamespace(mountpoint=str(path), fstype=kind) for path, kind in kinds.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(Location, "free_bytes", lambda self: 50 * GB)
    (tmp_path / "link").symlink_to(tmp_path / "ram")
    budget = Budget(default_memory())
    for folder in ("ram/new", "link/new"):
        assert 0 < budget.disk(Location.of(tmp_path / folder)) < 2 * GB - budget.limit
        assert Budget(3 * GB).disk(Location.of(tmp_path / folder)) == 0
    for folder in ("ramble", "ram/disk/new"):
        assert budget.disk(Location.of(tmp_path / folder)) == 50 * GB


def own_budget():
    with open_context() as context:
        return context.budget


@pytest.fixture
def unlimited(monkeypatch):
    for name in threads._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with threadpool_limits(CPU_COUNT):
        yield


@several_cores
def test_a_thread_limit_holds_but_leaves_the_memory_and_yields_to_dasks_setting(unlimited, cgroups, monkeypatch):
    whole = own_budget()
    assert whole.threads > 1
    with open_context():  # which itself holds BLAS to one thread
        assert own_budget() == whole
    with threadpool_limits(1):
        assert own_budget() == Budget(whole.limit, threads=1)
        with dask.config.set(num_workers=2):
            assert own_budget().threads == 2
    for value, expected in {"1": 1, "1,4": 1, "": whole.threads, "0": whole.threads}.items():
        monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", value)
        assert own_budget().threads == expected


@several_cores
@pytest.mark.parametrize("backend", ["loky", "threading"])
@pytest.mark.slow
def test_the_fits_of_a_parallel_search_share_the_machine(unlimited, backend):
    def budget_as_scores(*_):
        from krr_dask._runtime.opening import open_context

        with open_context() as context:
            return {"threads": context.budget.threads, "share": context.budget.limit / default_memory()}

    search = GridSearchCV(KernelRidge(), {"alpha": [0.1, 1]}, scoring=budget_as_scores, refit=False, cv=2, n_jobs=2)
    with joblib.parallel_config(backend):
        found = search.fit(*smooth_data(50)).cv_results_
    if backend == "loky":
        joblib.externals.loky.get_reusable_executor().shutdown()
    assert found["mean_test_threads"].max() <= CPU_COUNT // 2
    assert found["mean_test_share"] == pytest.approx(0.5, rel=0.1)
    assert search.set_params(n_jobs=1).fit(*smooth_data(50)).cv_results_["mean_test_share"] == pytest.approx(1, rel=0.1)


AFTER_A_NANNY = """
import json, os, distributed
distributed.LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0").close()
from krr_dask._linalg.threads import thread_limit
print(json.dumps([os.environ["OMP_NUM_THREADS"], thread_limit()]))
"""


@several_cores
@pytest.mark.parametrize(("given", "expected"), [({}, CPU_COUNT), ({"OMP_NUM_THREADS": "1"}, 1)], ids=str)
def test_the_limit_that_a_nanny_writes_for_its_worker_is_not_the_users(given, expected):
    clean = {
        name: value for name, value in os.environ.items() if not name.endswith(("_THREADS", "_THRESHOLD_", "SEED"))
    }
    done = subprocess.run([sys.executable, "-c", AFTER_A_NANNY], env=clean | given, capture_output=True, check=True)
    assert json.loads(done.stdout) == ["1", expected]


@several_cores
def test_overlapping_requests_for_blas_threads_get_the_least_and_leave_no_trace():
    def counts():
        return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    entered, leave = threading.Event(), threading.Event()

    def factorise():
        with threads.blas_threads(1):
            entered.set()
            leave.wait(60)

    with threadpool_limits(2):
        with threads.serial_blas():
            (other := threading.Thread(target=factorise)).start()
            entered.wait()
            with threads.blas_threads(2):
                overlapping = counts()
                leave.set()
                other.join()
                assert (overlapping, counts()) == ({1}, {2})
            assert counts() == {1}
        assert counts() == {2}
