import json
import pickle
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from krr_dask import KernelClassifier, KernelRegressor, KernelRidge, KernelRidgeCV, kernels, load_model
from krr_dask._data.location import Location
from krr_dask._storage import manifest, model_reading, model_store
from krr_dask._tables.coding import Coding
from krr_dask.errors import InputError, StorageError
from tests import user_code
from tests.reference import smooth_data

X, Y = smooth_data(120, targets=2)
RBF = {"kernel": "rbf", "standardize": True, "fit_intercept": True}


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
@pytest.mark.parametrize("form", [pd.DataFrame(X, columns=list("abcd")), sparse.csr_matrix(X)], ids=["frame", "sparse"])
@pytest.mark.parametrize(
    "model",
    [
        *(
            KernelRidge([0.1, 1], solver=solver, n_components=30, **RBF)
            for solver in ("dense", "cg", "nystrom", "random_features")
        ),
        KernelRidge(solver="nystrom", centers=X[:9], **RBF),
        KernelRidge(standardize=True),
        KernelRidge(kernel=2 * kernels.Matern([1, 2, 3, 4], 0.5) + kernels.Linear()),
        KernelRidgeCV([0.1, 1], gammas=[0.1, 1], cv=3),
    ],
    ids=range(8),
)
def test_a_ridge_model_comes_back_whole(tmp_path, model, form):
    model.fit(form, Y, np.arange(120) % 3).save(tmp_path / "m.zarr")
    for copy in (load_model(tmp_path / "m.zarr"), pickle.loads(pickle.dumps(model))):
        assert type(copy) is type(model)
        np.testing.assert_allclose(
            copy.predict(form, return_std=True), model.predict(form, return_std=True), atol=1e-12
        )
        assert {name for name in vars(copy) if name.endswith("_")} == {
            name for name in vars(model) if name.endswith("_")
        }
        np.testing.assert_array_equal(copy.residual_, model.residual_)


def test_classifiers_other_losses_and_precomputed_kernels_come_back(tmp_path):
    labels = np.array(["a", "b", "c"], object)[np.arange(120) % 3]
    for model, features, y in (
        (KernelClassifier(class_weight={"a": 2}), X, labels),
        (KernelClassifier(loss="hinge"), X, Y[:, 0] > 0),
        (KernelRegressor(loss="poisson"), X, np.exp(Y)),
        (KernelRidge(kernel="precomputed"), X @ X.T, Y),
    ):
        model.fit(features, y).save(tmp_path / "m.zarr")
        copy = load_model(tmp_path / "m.zarr")
        np.testing.assert_array_equal(copy.predict(features), model.predict(features), strict=True)
        assert copy.get_params() == model.get_params()


@pytest.mark.parametrize(
    "kernel", [user_code.Cauchy(2.0), kernels.FeatureMap(user_code.squares), user_code.on_two_rows], ids=range(3)
)
def test_users_code_is_named_and_imported_only_on_trust(tmp_path, kernel):
    model = KernelRidge(kernel=kernel).fit(X[:30], Y[:30])
    model.save(tmp_path / "m.zarr")
    with pytest.raises(InputError, match="tests.user_code:.*trust=True"):
        load_model(tmp_path / "m.zarr")
    np.testing.assert_array_equal(load_model(tmp_path / "m.zarr", trust=True).predict(X), model.predict(X))


def test_a_lambda_and_a_foreign_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match="lambda"):
        KernelRidge(kernel=lambda x, z: x @ z).fit(X[:9], Y[:9]).save(tmp_path / "m.zarr")
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="holds something else"):
        KernelRidge().fit(X, Y).save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize("array", ["centers", "coefficients"])
@pytest.mark.parametrize("hold", [0, 1e9])
@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda chunk: chunk.write_bytes(b"\1" + chunk.read_bytes()[1:])], ids=["lost", "flipped"]
)
def test_a_lost_or_damaged_chunk_is_an_error_and_not_zeros(tmp_path, array, hold, harm):
    KernelRidge(kernel="rbf").fit(X, Y).save(tmp_path / "m.zarr")
    harm(next(tmp_path.glob(f"m.zarr/*/{array}/c/0/0")))
    with pytest.raises(StorageError, match="incomplete or damaged"):
        model_reading.open_model(Location.of(tmp_path / "m.zarr"), False, hold)[0].decision(X)


def test_large_training_rows_stay_in_storage(tmp_path, monkeypatch):
    model = KernelRidge(kernel="rbf").fit(X, Y)
    model.save(tmp_path / "m.zarr")
    monkeypatch.setattr(model_reading, "HELD_BYTES", 0)
    copy = load_model(tmp_path / "m.zarr")
    assert isinstance(copy.X_fit_, da.Array)
    np.testing.assert_allclose(copy.predict(X), model.predict(X), atol=1e-13)


def test_a_failed_save_leaves_the_earlier_model_or_none(tmp_path, monkeypatch):
    first = KernelRidge(kernel="rbf").fit(X, Y)
    first.save(tmp_path / "m.zarr")
    monkeypatch.setattr(model_store, "write_table", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
    for name in ("m.zarr", "new.zarr"):
        with pytest.raises(StorageError, match="disk is full"):
            KernelRidge(9, kernel="rbf").fit(X, Y).save(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["m.zarr"]
    np.testing.assert_array_equal(load_model(tmp_path / "m.zarr").dual_coef_, first.dual_coef_)


@pytest.mark.parametrize("changed", [False, True])
def test_a_model_that_reads_its_centres_from_a_path_can_be_saved_to_it(tmp_path, monkeypatch, changed):
    monkeypatch.setattr(model_reading, "HELD_BYTES", 0)
    model = KernelRidge(kernel="rbf").fit(X, Y)
    model.save(tmp_path / "m.zarr")
    loaded = load_model(tmp_path / "m.zarr")
    loaded.dual_coef_ *= 1 + changed
    for _ in range(2):
        loaded.save(tmp_path / "m.zarr")
    for copy in (loaded, load_model(tmp_path / "m.zarr")):
        np.testing.assert_allclose(copy.predict(X), (1 + changed) * model.predict(X), atol=1e-12)
    assert len(list(tmp_path.glob("m.zarr/arrays-*"))) == 1 + changed


def test_a_changed_manifest_is_detected_and_can_be_saved_over(tmp_path):
    model, file = KernelRidge(kernel="rbf", gamma=0.25).fit(X, Y), tmp_path / "m.zarr/zarr.json"
    model.save(file.parent)
    file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True))  # as another tool may lay it out
    assert load_model(file.parent).gamma == 0.25
    file.write_text(file.read_text().replace('"gamma": 0.25', '"gamma": 0.35'))
    with pytest.raises(StorageError, match="manifest has changed"):
        load_model(file.parent)
    model.save(file.parent)
    assert load_model(file.parent).gamma == 0.25


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
def test_the_stored_keys_are_those_of_format_1_and_hold_every_fact(tmp_path):
    model = KernelRidgeCV([0.1, 1]).fit(X, Y)
    model.save(tmp_path / "m.zarr")
    stored = manifest.stored_manifest(Location.of(tmp_path / "m.zarr"))
    assert " ".join(stored) == "format written_by generation digests features settings classes facts interface checksum"
    assert stored["facts"] == model._model.facts.to_json()
    assert set(stored["interface"]) == {"estimator", "parameters", "flat", "feature_names"}


@pytest.mark.parametrize("with_checksum", [False, True])
@pytest.mark.parametrize(
    ("section", "key", "value", "named"),
    [
        (None, "format", 99, "format 99"),
        ("settings", "warp", 1, "warp"),
        ("settings", "kernel", "warp", "warp"),
        ("settings", "loss", "warp", "warp"),
        ("settings", "kernel", {"class": "krr_dask.kernels:Warp"}, "Warp"),
        ("settings", "kernel", {"class": "krr_dask.kernels:RBF", "warp": 1}, "warp"),
        ("settings", "kernel", {"class": "krr_dask.kernels:Matern", "nu": "learned"}, "learned"),
        ("interface", "estimator", "Warp", "Warp"),
        ("interface", "parameters", {"warp": 1}, "warp"),
        ("interface", "warp", 1, "warp"),
        ("interface", "coding", Coding([]).to_json() | {"warp": 1}, "warp"),
        ("facts", "solver", "warp", "warp"),
        ("digests", "warp", "0", "warp"),
    ],
    ids=range(13),
)
def test_whatever_a_newer_release_added_says_upgrade(tmp_path, section, key, value, named, with_checksum):
    KernelRidge().fit(X, Y).save(tmp_path / "m.zarr")
    stored = manifest.stored_manifest(location := Location.of(tmp_path / "m.zarr"))
    del stored["checksum"]
    (stored[section] if section else stored)[key] = value
    manifest.write_group(
        location, {"krr_dask": stored | ({"checksum": manifest._checksum(stored)} if with_checksum else {})}
    )
    with pytest.raises(InputError, match=f"has .*{named}.*Upgrade"):
        load_model(tmp_path / "m.zarr")
