"""Novelty ranks a row among the training rows, and sees what a kernel cannot."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial import KDTree

from krr_dask import AutoKernelRegressor, KernelClassifier, KernelRidge, load_model
from krr_dask.errors import InputError
from tests.conftest import houses

pytestmark = pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning", "ignore::krr_dask.errors.DataWarning")
RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.normal(size=(2, 900, 3))
Y = np.sin(X[:, 0]) + X[:, 1]


def test_it_is_the_rank_of_the_distance_to_the_nearest_row():
    scales = np.array([1, 2, 4.0])
    model = KernelRidge(0.1, kernel="rbf", length_scale=scales).fit(X, Y)
    tree = KDTree(X / scales)
    inside = NEW[np.abs(NEW).max(axis=1) < 2]
    expected = (tree.query(X / scales, 2)[0][:, 1] < tree.query(inside / scales)[0][:, None]).mean(axis=1)
    np.testing.assert_allclose(model.predict_novelty(inside), expected, atol=1e-12)
    np.testing.assert_allclose(model.predict_novelty(da.from_array(inside, 200)).compute(), expected, atol=1e-12)
    assert not model.predict_novelty(X).any()


@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "cg"},
        {"solver": "nystrom", "n_components": 80, "centers": "rpcholesky"},
        {"solver": "random_features", "n_components": 50},
        {"solver": "local", "cell_size": 100},
        {"solver": "primal", "kernel": "linear"},
        {"solver": "dense", "kernel": "poly"},
    ],
    ids=lambda settings: settings["solver"],
)
def test_new_rows_like_the_old_ones_have_even_novelty(settings, tmp_path):
    KernelRidge(**{"alpha": 0.1, "kernel": "rbf", "random_state": 0} | settings).fit(X, Y).save(tmp_path / "m")
    model = load_model(tmp_path / "m")
    np.testing.assert_allclose(np.quantile(model.predict_novelty(NEW), [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.07)
    assert model.predict_novelty([[0, 0, 30.0]]).tolist() == [1]


def test_it_sees_past_flat_warps_and_among_levels():
    frame = houses(400).assign(
        street=[f"s{min(number, 14)}" if number < 380 else f"rare{number}" for number in range(400)]
    )
    model = AutoKernelRegressor("fast").fit(frame.drop(columns="price"), frame.price)
    row = frame.iloc[100].to_dict()
    changes = [{}, {"rooms": 7}, {"rooms": 1e7}, {"district": "west"}, {"street": "new"}, {"garden": "maybe"}]
    known, near, far, unseen, pooled, third = model.predict_novelty([row | change for change in changes])
    assert known == 0 and far == unseen == third == 1 and 0.9 < pooled <= 1 and near > 0.9


def test_the_range_is_that_of_all_rows_with_weight_and_grows_with_added_rows():
    rows, weights = np.vstack([np.tile(X, (20, 1)), [[0, 0, 50], [90, 0, 0]]]), np.append(np.ones(18_001), 0)
    model = KernelRidge(0.1, kernel="linear").fit(rows, rows[:, 1], weights)
    assert model._model.facts.profile.highs == [X[:, 0].max(), X[:, 1].max(), 50]
    assert model.partial_fit([[0, 70.0, 0]], [1])._model.facts.profile.highs[1:] == [70, 50]


def test_sparse_rows_and_models_that_have_none():
    wide = sparse.random(200, 3000, 0.01, "csr", random_state=0)
    model = KernelClassifier(0.1, loss="squared", kernel="cosine").fit(wide[:150], np.arange(150) % 2)
    assert 0.2 < model.predict_novelty(wide[150:]).mean() < 0.8 and model.predict_novelty(9 * wide[:1]) == 1
    assert not hasattr(KernelRidge(kernel="precomputed"), "predict_novelty")
    with pytest.raises(InputError, match="2,000 features"):
        KernelRidge(kernel="rbf", solver="random_features", n_components=9).fit(wide, np.ones(200)).predict_novelty(
            wide
        )


def test_the_command_adds_novelty_and_counts_rows_beyond_the_range(space):
    space.run(data={"missing": "drop"})
    new = houses(40, 1)
    new.loc[:1, "area"], new.loc[2, "rooms"], new.loc[3, "district"] = 1e7, np.nan, "west"
    new.to_csv(space.folder / "new.csv", index=False)
    arguments = "predict", space.out / "model.zarr", space.folder / "new.csv", "-o", space.folder / "p.csv"
    assert "2 rows have a value well beyond the training range: 2 in 'area'" in space.command(*arguments)
    plain = pd.read_csv(space.folder / "p.csv")
    space.command(*arguments, "--novelty")
    found = pd.read_csv(space.folder / "p.csv")
    pd.testing.assert_frame_equal(found.drop(columns="novelty"), plain)
    assert found.novelty[[0, 1, 3]].tolist() == [1, 1, 1] and np.isnan(found.novelty[2])
    np.testing.assert_allclose(found.novelty[4:], load_model(space.out / "model.zarr").predict_novelty(new[4:]))
