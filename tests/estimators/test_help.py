"""What ``help()`` shows is complete and true, and a method that cannot work is absent."""

import doctest
import inspect
import re
from typing import get_args

import numpy as np
import pytest

import krr_dask
from krr_dask import AutoKernelRegressor, KernelClassifier, KernelRegressor, KernelRidge, KernelRidgeCV, kernels
from krr_dask._loss_traits import LOSSES
from krr_dask._settings import ClassificationLossName, KernelName, RegressionLossName
from krr_dask.errors import InputError
from krr_dask.kernels._named import FAMILIES
from tests import user_code
from tests.reference import smooth_data

CALLABLES = [getattr(krr_dask, name) for name in krr_dask.__all__ if callable(getattr(krr_dask, name))]
ESTIMATORS = list(filter(inspect.isclass, CALLABLES))
X, Y = smooth_data(40, targets=2)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_every_parameter_is_documented_with_its_default(kind):
    documented = dict(re.findall(r"^(\w+) : .*, default=(.*)\n    \S", kind.__doc__, re.MULTILINE))
    assert documented == {name: repr(default) for name, default in kind().get_params().items()}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("public", CALLABLES)
def test_the_example_runs_and_its_models_attributes_are_documented(public, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(public), {}, public.__name__, None, 0)
    result = doctest.DocTestRunner(verbose=False).run(example, clear_globs=False)
    assert result.attempted > 0
    assert result.failed == 0
    if public in ESTIMATORS:
        fitted = {name for name, value in vars(example.globs["model"]).items() if name[-1] == "_" and value is not None}
        assert fitted <= set(re.findall(r"^(\w+_) : ", public.__doc__, re.MULTILINE))


def test_the_choices_are_the_names_that_a_fit_accepts():
    assert set(get_args(KernelName)) == {name for name, family in FAMILIES.items() if not family.learned}
    assert set(get_args(RegressionLossName)) == {name for name, traits in LOSSES.items() if traits.regresses}
    assert set(get_args(ClassificationLossName)) == {name for name, traits in LOSSES.items() if traits.classifies}


JOINT = {"predict_cov", "sample_y", "predict_average"}
ERROR_BARS = JOINT | {"predict_std", "predict_interval"}
CONDITIONAL = ERROR_BARS | {"predict_gradient", "predict_proba", "partial_fit"}
NYSTROM = {"kernel": "rbf", "solver": "nystrom", "n_components": 10, "random_state": 0}
BANDS = kernels.Linear(columns=[0]) + kernels.RBF(2)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize(
    ("model", "absent"),
    [
        (KernelRidge(kernel="poly"), set()),
        (KernelRidge(kernel={"sum": ["rbf", "linear"]}), set()),
        (KernelRidge(kernel="precomputed"), JOINT | {"predict_gradient", "partial_fit"}),
        (KernelRidge(kernel="sigmoid"), ERROR_BARS),
        (KernelRidge(kernel=2 * user_code.Cauchy()), {"predict_gradient"}),
        (KernelRidge(kernel=user_code.Sharpened()), {"predict_gradient"}),
        (KernelRidge(kernel=user_code.on_two_rows), {"predict_gradient"}),
        (KernelRidge(**NYSTROM, route="gram"), set()),
        (KernelRidge(**NYSTROM, route="cg"), {"partial_fit"}),
        (KernelRidge(**NYSTROM, route="tiled"), ERROR_BARS | {"partial_fit"}),
        (KernelRidgeCV(kernel=BANDS, weights_per_target=True), ERROR_BARS | {"partial_fit"}),
        (KernelRegressor(kernel=kernels.FeatureMap(user_code.squares)), {"predict_gradient"}),
        (KernelClassifier(), {"partial_fit"}),
        (KernelClassifier(loss="squared"), {"predict_proba", "partial_fit"}),
        (KernelClassifier(solver="local"), set()),
        (AutoKernelRegressor("fast", loss="huber", solver="exact"), JOINT | {"predict_std", "partial_fit"}),
        (AutoKernelRegressor("fast", loss="huber", solver="local"), JOINT | {"predict_std"}),
    ],
    ids=range(17),
)
def test_a_method_works_or_is_absent_both_before_and_after_the_fit(model, absent):
    offered = {name for name in CONDITIONAL if hasattr(type(model), name)}
    assert {name for name in offered if not hasattr(model, name)} == absent
    rows = X @ X.T if model.kernel == "precomputed" else X
    y = Y[:, 0] > 0 if isinstance(model, KernelClassifier) else Y
    model.fit(rows, y)
    for name in absent:
        assert not hasattr(model, name)
        with pytest.raises(InputError, match=rf"has no {name}\. .+\. (Fit|Call) "):
            getattr(model, name)
        with pytest.raises(InputError, match=f"has no {name}"):
            getattr(type(model), name)(model, rows)
    for name in offered - absent - {"partial_fit"}:
        options = {"predict_interval": {"level": 0.5}, "predict_average": {"groups": [0, 1, 0]}}.get(name, {})
        if model.kernel == "precomputed":
            options["diagonal"] = rows.diagonal()[:3]
        assert np.isfinite(getattr(model, name)(rows[:3], **options)).all()
    if "partial_fit" in offered - absent:
        model.partial_fit(rows[:3], y[:3])


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_a_fitted_model_keeps_its_methods_when_a_parameter_changes():
    model = KernelRidge(kernel="rbf").fit(X, Y)
    before = model.predict_std(X)
    np.testing.assert_array_equal(model.set_params(kernel="sigmoid").predict_std(X), before)
    assert not hasattr(model.fit(X, Y), "predict_std")


@pytest.mark.parametrize("parameters", [{"kernel": "rfb"}, {"kernel": "poly", "degree": "two"}])
def test_a_wrong_parameter_is_left_for_the_fit_to_explain(parameters):
    with pytest.raises(InputError, match="Unknown kernel|degree must"):
        KernelRidge(**parameters).partial_fit(X, Y)
    assert hasattr(KernelRidge(**parameters), "predict_std")
