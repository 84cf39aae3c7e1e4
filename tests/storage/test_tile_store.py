import collections

import numpy as np
import pytest
import zarr

from krr_dask import KernelRidge
from krr_dask._data import location
from krr_dask._operators.tile_store import TileStore
from krr_dask.errors import BudgetError
from tests.reference import rbf, ridge, smooth_data

X, Y = smooth_data(250)


@pytest.fixture
def computed(monkeypatch):
    made, tile = [], TileStore.tile
    monkeypatch.setattr(
        TileStore, "tile", lambda self, i, j, make: tile(self, i, j, lambda: made.append((i, j)) or make())
    )
    return made


def check(folder, X=X, alpha=0.1, gamma=0.5, solver="cg"):
    model = KernelRidge(
        alpha, kernel="rbf", gamma=gamma, solver=solver, tile_dir=folder, block_size=100, tol=1e-10
    ).fit(X, Y)
    np.testing.assert_allclose(model.dual_coef_, ridge(rbf(X, X, gamma), Y, alpha)[0], atol=1e-7)


def test_one_triangle_is_computed_once_and_serves_later_fits(tmp_path, computed):
    check(tmp_path)
    check(tmp_path, alpha=1.0)
    check(tmp_path, solver="dense")
    assert sorted(computed) == [(i, j) for i in range(3) for j in range(i + 1)]
    stored = zarr.open_array(next(tmp_path.iterdir()), mode="r")[:]
    np.testing.assert_allclose(np.tril(stored), np.tril(rbf(X, X, 0.5)), atol=1e-14)
    assert np.isnan(stored[0, 100:]).all()


def test_other_data_or_another_kernel_never_meets_these_tiles(tmp_path, computed):
    moved = X.copy()
    moved[249, 3] += 0.5
    for arguments in ({}, {"X": moved}, {"gamma": 0.51}):
        check(tmp_path, **arguments)
    assert len(computed) == 18


def test_missing_and_damaged_tiles_are_rebuilt(tmp_path, computed):
    check(tmp_path)
    (store,) = tmp_path.iterdir()
    (store / "c/1/0").unlink()
    (store / "c/1/1").write_bytes(b"")
    (store / "zarr.json").write_text("{")
    for name in ("c/0/0", "c/2/2"):
        content = bytearray((store / name).read_bytes())
        content[100] ^= 1
        (store / name).write_bytes(content)
    computed.clear()
    check(tmp_path)
    assert sorted(computed) == [(0, 0), (1, 0), (1, 1), (2, 2)]


def test_free_disk_is_checked_first(tmp_path, computed, monkeypatch):
    monkeypatch.setattr(location.shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(1000))
    with pytest.raises(BudgetError, match="480 kB of disk"):
        check(tmp_path)
    assert not computed


@pytest.mark.parametrize(("features", "tiles"), [(8, "recompute"), (784, "zarr")])
def test_auto_stores_tiles_for_wide_data_only(features, tiles):
    assert KernelRidge(kernel="rbf", solver="cg").fit(*smooth_data(200, features))._model.facts.tiles == tiles


@pytest.mark.parametrize(("alpha", "stored"), [(0.1, np.float32), (1e-7, np.float64)])
def test_auto_keeps_float32_tiles_for_steps_that_can_use_them(monkeypatch, alpha, stored):
    (X, y), read, tile = smooth_data(300, 256, targets=3), set(), TileStore.tile
    monkeypatch.setattr(TileStore, "tile", lambda self, *a: read.add((found := tile(self, *a)).dtype.type) or found)
    model = KernelRidge(alpha, kernel="rbf", gamma=0.002, solver="cg", block_size=128, tol=1e-10).fit(X, y)
    np.testing.assert_allclose(model.dual_coef_, np.linalg.solve(rbf(X, X, 0.002) + alpha * np.eye(300), y), atol=1e-8)
    assert read == {stored}
