"""A pickled estimator holds the stored form of its model, and comes back as it was."""

import copy
import io
import pickle
import subprocess
import sys

import cloudpickle
import dask.array as da
import joblib
import numpy as np
import pandas as pd
import pytest
import zarr
from dask.tokenize import tokenize

import krr_dask
from krr_dask import KernelClassifier, KernelRegressor, KernelRidge, kernels, load_model, losses
from krr_dask._storage import model_reading
from krr_dask.errors import InputError, SettingWarning
from scripts.make_pickled_fixtures import CASES, GROWN, INPUTS, TARGETS
from tests import user_code
from tests.reference import smooth_data

X, Y = smooth_data(60, targets=2)


def named_classes(model):
    """Return the names of this package's classes and functions that the model's pickle imports."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("krr_dask"):
                names.add(name)
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(model))).load()
    return names


def unpickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("label", CASES)
def test_a_pickle_names_only_its_estimator_and_comes_back_the_same(label):
    name, parameters, source, target, methods = CASES[label]
    rows, y = INPUTS[source], TARGETS[target]
    model = getattr(krr_dask, name)(**parameters).fit(rows, y)
    assert named_classes(model) == {name}
    twin = unpickled(model)
    np.testing.assert_equal(twin.get_params(), model.get_params())
    assert vars(twin).keys() == vars(model).keys()
    assert dict(twin._model.settings) == dict(model._model.settings)
    assert type(twin._model.basis) is type(model._model.basis)
    for attribute in vars(model):
        if attribute.endswith("_") and source != "sparse":
            np.testing.assert_equal(getattr(twin, attribute), getattr(model, attribute), attribute)
    for method in methods:
        np.testing.assert_array_equal(getattr(twin, method)(rows[:8]), getattr(model, method)(rows[:8]), method)
    if label in GROWN:
        expected = model.partial_fit(rows[:10], y[:10]).predict(rows[:8])
        np.testing.assert_allclose(twin.partial_fit(rows[:10], y[:10]).predict(rows[:8]), expected, atol=1e-6)
        assert named_classes(twin) == {name}


@pytest.mark.parametrize("name", sorted({*kernels.__all__, *losses.__all__} - {"Kernel", "Loss"}))
def test_every_public_kernel_and_loss_is_pickled_as_data(name):
    pair = kernels.RBF(), kernels.Linear(columns=[0])
    arguments = {
        "Sum": pair,
        "Product": pair,
        "Scaled": (pair[1], 2.0),
        "Rotated": (pair[0], [[1, 2], [0, 1]], (10, 50)),
        "FeatureMap": (user_code.squares,),
        "Warped": (pair[0], [[0, 1]], [[0, 2]]),
    }
    public = getattr(kernels if name in kernels.__all__ else losses, name)(*arguments.get(name, ()))
    model = KernelRegressor(**{"kernel" if name in kernels.__all__ else "loss": public})
    assert named_classes(model) == {"KernelRegressor"}
    assert unpickled(model).get_params() == model.get_params()


def test_named_scales_keep_their_names_and_a_kernel_stays_one_object():
    frame = pd.DataFrame(X, columns=list("abcd"))
    scales = pd.Series([4.0, 3, 2, 1], list("dcba"))
    model = KernelRidge(kernel=2 * kernels.RBF(scales)).fit(frame, Y)
    assert named_classes(model) == {"KernelRidge"}
    np.testing.assert_array_equal(unpickled(model).fit(frame, Y).predict(frame), model.predict(frame))
    with pytest.warns(SettingWarning, match="the change of kernel__factor has"):
        unpickled(model).set_params(kernel__factor=3.0).partial_fit(frame[:2], Y[:2])


def test_users_code_and_subclasses_are_left_to_pickle():
    class Annotated(KernelRegressor):
        def fit(self, X, y):
            self.note_ = {"rows": len(X)}
            return super().fit(X, y)

    for parameters in (
        {"kernel": lambda x, z: (x @ z + 1) ** 2},
        {"kernel": kernels.FeatureMap(lambda rows: rows**2) + user_code.Sharpened(), "loss": user_code.LogCosh()},
        {"solver": "nystrom", "centers": X[:9], "random_state": np.random.RandomState(0)},
    ):
        model = Annotated(**parameters).fit(X, Y)
        for twin in (cloudpickle.loads(cloudpickle.dumps(model)), copy.deepcopy(model), copy.copy(model)):
            assert twin.note_ == {"rows": 60}
            np.testing.assert_array_equal(twin.predict(X), model.predict(X))


def test_a_deep_copy_shares_no_arrays_and_a_pickle_is_repeatable():
    model = KernelRidge(kernel=kernels.RBF()).fit(X, Y)
    assert tokenize(model, ensure_deterministic=True) == tokenize(model, ensure_deterministic=True)
    twin, expected = copy.deepcopy(model), model.predict(X)
    twin.dual_coef_[:] = 0
    assert not twin.predict(X).any()
    np.testing.assert_array_equal(model.predict(X), expected)


def test_small_integers_are_not_widened():
    pixels = np.random.default_rng(0).integers(0, 256, (100, 1000), np.uint8)
    model = KernelClassifier(loss="squared", gamma=1e-7).fit(pixels, np.arange(100) % 2)
    assert len(pickle.dumps(model)) < 2.5 * pixels.nbytes
    np.testing.assert_array_equal(unpickled(model).decision_function(pixels), model.decision_function(pixels))


@pytest.mark.parametrize("form", ["dask", "zarr"])
def test_lazy_training_rows_stay_lazy(tmp_path, form):
    zarr.save_array(tmp_path / "X.zarr", X)
    rows = zarr.open_array(tmp_path / "X.zarr") if form == "zarr" else da.from_zarr(tmp_path / "X.zarr")
    twin = unpickled(KernelRidge(kernel="rbf").fit(rows, Y))
    assert type(twin.X_fit_) is type(rows)
    np.testing.assert_allclose(twin.predict(X), KernelRidge(kernel="rbf").fit(X, Y).predict(X), atol=1e-12)


def test_centres_in_storage_stay_there_and_rows_can_be_added(tmp_path, monkeypatch):
    KernelRidge(kernel="rbf").fit(X[:50], Y[:50]).save(tmp_path / "model.zarr")
    monkeypatch.setattr(model_reading, "HELD_BYTES", 0)
    loaded = load_model(tmp_path / "model.zarr")
    assert X[0].tobytes() not in pickle.dumps(loaded)
    grown = unpickled(unpickled(loaded).partial_fit(X[50:], Y[50:]))
    np.testing.assert_allclose(grown.predict(X), KernelRidge(kernel="rbf").fit(X, Y).predict(X), atol=1e-9)


def test_joblib_maps_the_arrays_and_a_new_process_needs_no_zarr(tmp_path):
    model = KernelRidge(kernel="rbf", standardize=True).fit(X, Y)
    joblib.dump(model, path := tmp_path / "model.joblib")
    np.testing.assert_array_equal(joblib.load(path, mmap_mode="r").dual_coef_, model.dual_coef_)
    code = "import joblib, sys; joblib.load(sys.argv[1]); assert 'zarr' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, path], check=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.update(format=99), "format 99"),
        (lambda stored: stored["settings"].update(novelty=1), "the setting 'novelty'"),
        (lambda stored: stored["facts"].update(solver="novel"), "the solver 'novel'"),
        (lambda stored: stored["arrays"].update(novelty=X), "the array 'novelty'"),
        (lambda stored: stored["settings"]["kernel"].update(novelty=1), "RBF with the parameter 'novelty'"),
        (
            lambda stored: stored["settings"]["kernel"].update({"krr_dask:class": "krr_dask.kernels:Novel"}),
            "kernels:Novel",
        ),
    ],
    ids=range(6),
)
def test_what_a_later_release_added_is_refused(change, message):
    state = KernelRidge(kernel=kernels.RBF()).fit(X, Y).__getstate__()
    change(state["_stored_model"])
    with pytest.raises(InputError, match=f"in this pickle.*{message}.*Upgrade"):
        KernelRidge().__setstate__(state)
