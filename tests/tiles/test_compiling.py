"""The cache of machine code, when it is shared, raced for or damaged."""

import os
import runpy
import subprocess
import sys

import numba
import pytest

MODULE = """
from krr_dask._tiles.compiling import compiled

@compiled
def shifted(x):
    return x + 123456789
"""


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Gives the loop as a new process would find it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "loop.py").write_text(MODULE)
    return lambda: runpy.run_path(str(tmp_path / "loop.py"), run_name=__name__.partition(".")[0])["shifted"]


def is_cached(loop, x):
    assert loop(x) == x + 123456789
    return bool(loop.stats.cache_hits)


DAMAGE = {
    "empty index": ("*.nbi", lambda data: b""),
    "short index": ("*.nbi", lambda data: data[:40]),
    "zeroed index": ("*.nbi", lambda data: bytes(len(data))),
    "empty data": ("*.nbc", lambda data: b""),
    "short data": ("*.nbc", lambda data: data[:-50]),
    "changed code": ("*.nbc", lambda data: data.replace((123456789).to_bytes(4, "little"), b"\1\2\3\4")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_mended(fresh, tmp_path, damage):
    assert not is_cached(fresh(), 1)
    assert is_cached(fresh(), 1)
    pattern, change = DAMAGE[damage]
    (file,) = tmp_path.rglob(pattern)
    if (damaged := change(file.read_bytes())) == file.read_bytes():
        pytest.skip("this processor's code does not hold the constant in one piece")
    file.write_bytes(damaged)
    assert not is_cached(fresh(), 1)
    assert is_cached(fresh(), 1)


def test_an_index_that_a_race_left_pointing_at_other_code_is_a_miss(fresh, tmp_path):
    fresh()(0.5)
    (index,) = tmp_path.rglob("*.nbi")
    for_floats = index.read_bytes()
    index.unlink()
    fresh()(1)  # takes the same data file
    index.write_bytes(for_floats)
    assert not is_cached(fresh(), 0.5)


def test_another_processor_writes_files_of_its_own(fresh, tmp_path):
    fresh()(1)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.nb?")}
    other = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    (tmp_path / "use.py").write_text("import loop; loop.shifted(1)")
    subprocess.run([sys.executable, tmp_path / "use.py"], env=os.environ | other, check=True)
    assert len(list(tmp_path.rglob("*.nbi"))) == 2
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize("moved", ["registry.cpu_target", "cgutils.get_or_insert_function"])
def test_a_numba_whose_internals_have_moved_is_named(moved):
    code = f"import numba; del numba.core.{moved}; import krr_dask._tiles.loops"
    last = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert f"cannot compile its loops with numba {numba.__version__}" in last
    assert moved.partition(".")[2] in last
