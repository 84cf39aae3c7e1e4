"""The one table of texts from which the estimators' docstrings, and the reference, list parameters and attributes."""

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, get_args

from krr_dask import _settings as choices

_Class = TypeVar("_Class", bound=type)
#: With its indent, a line then fits the 80 columns of ``help()``.
_WIDTH = 72


class Description(NamedTuple):
    """The type and the meaning of a parameter or a fitted attribute."""

    type: str
    text: str


def _one_of(literal: Any) -> str:
    return "{" + ", ".join(map(repr, get_args(literal))) + "}"


_FLOAT_PER_TARGET = "float or array of shape (targets,)"

#: What a parameter means, unless one of the tables below says otherwise for a kind of estimator.
PARAMETERS = {
    "alpha": Description(
        _FLOAT_PER_TARGET, "The penalty on the summed loss. If neither it nor ``lam`` is given, it is 1."
    ),
    "lam": Description(
        _FLOAT_PER_TARGET, "The penalty on the mean loss, in place of ``alpha = lam * sum(sample_weight)``."
    ),
    "alphas": Description(
        "array", "The penalties to try. If neither they nor ``lams`` are given, a grid comes from the data."
    ),
    "lams": Description("array", "The penalties to try on the mean loss, in place of ``alphas``."),
    "gammas": Description("array", "The values of ``gamma`` to try."),
    "length_scales": Description("array", "The values of ``length_scale`` to try."),
    "cv": Description(
        "int, float, 'likelihood', splitter or pairs of index arrays",
        "A number of consecutive folds, a fraction of the rows to hold out at random, or a scikit-learn splitter. For "
        "ridge on the dense solver None leaves one row out at a time, and otherwise it holds out 20%. With the squared "
        "loss, 'likelihood' holds nothing out, and learns the penalty, with any scales and periods, from the marginal "
        "likelihood.",
    ),
    "alpha_per_target": Description("bool", "Whether to choose a penalty for each target."),
    "weights_per_target": Description(
        "bool",
        "Whether to fit banded ridge regression, in which each target has a penalty, and weights for the terms of a "
        "sum of kernels. Without ``cv`` the marginal likelihood chooses them. It holds a matrix of 8 n^2 bytes for "
        "each term, and seven more.",
    ),
    "effort": Description(_one_of(choices.EffortName), "How long the kernel is learned."),
    "categorical": Description(
        "list of str", "Numeric columns of a data frame to treat as text. Text, dates and gaps are found unaided."
    ),
    "loss": Description(
        f"{_one_of(choices.RegressionLossName)} or krr_dask.losses.Loss",
        "The loss to minimise. With 'poisson' the prediction is ``exp(f)``.",
    ),
    "delta": Description("float", "The size of error at which the Huber loss turns from quadratic to linear."),
    "quantile": Description("float", "The quantile that the quantile loss estimates, between 0 and 1."),
    "epsilon": Description("float", "The size of error that the epsilon-insensitive loss ignores."),
    "class_weight": Description(
        "'balanced' or dict",
        "A factor on the sample weights of each class. With 'balanced', all classes weigh the same in total.",
    ),
    "multi_class": Description(
        _one_of(choices.MultiClassName),
        "'ovr' fits each class against the rest. 'softmax' needs the logistic loss, and fits all the classes' "
        "probabilities jointly.",
    ),
    "kernel": Description(
        "str, krr_dask.kernels.Kernel or callable",
        "A kernel object, a function of two rows, or one of "
        f"{', '.join(map(repr, get_args(choices.KernelName)))}. With 'precomputed', X is the kernel matrix.",
    ),
    "gamma": Description(
        "float",
        "The factor in the rbf, laplacian, polynomial, sigmoid and chi2 kernels, as in scikit-learn. None means "
        "1 / features, or 1 for chi2.",
    ),
    "degree": Description("float", "The degree of the polynomial kernel."),
    "coef0": Description("float", "The constant in the polynomial and sigmoid kernels."),
    "kernel_params": Description("dict", "Keyword arguments for a kernel that is a function of two rows."),
    "length_scale": Description(
        "float or array of shape (features,)",
        "The width l of the rbf, laplacian and matern kernels, in place of ``gamma``: rbf is "
        "``exp(-r^2 / (2 l^2))``, and laplacian is ``exp(-r / l)``. For matern, None means ``sqrt(features)``.",
    ),
    "nu": Description(
        "float", "The smoothness of the matern kernel: any positive number. 0.5, 1.5 and 2.5 are the quickest."
    ),
    "signal_variance": Description(
        "float",
        "The variance that multiplies the kernel, in the target's units squared: the sill, less the nugget. None means "
        "that it is estimated. If it is given, deviations do not depend on y.",
    ),
    "fit_intercept": Description("bool", "Whether to fit an unpenalised intercept jointly with the coefficients."),
    "standardize": Description(
        "bool",
        "Whether to scale the features to a weighted mean of 0 and deviation of 1. Constant columns are left alone, "
        "and sparse input is not centred. Length scales and ``coef_`` are then in standardised units, while centres "
        "stay in yours.",
    ),
    "solver": Description(
        _one_of(choices.SolverName),
        "'dense' factorises the kernel matrix in 8 n^2 bytes. 'cg' runs conjugate gradients in memory linear in n. "
        "'primal' solves in the features of a linear kernel or a feature map. 'exact' chooses among those three. "
        "'nystrom' and 'random_features' approximate, in memory that does not depend on n. 'local' solves cells of "
        "near rows exactly, and blends them. 'auto' is 'exact' until that is too much work, and then 'nystrom', or "
        "with the learned kernel 'local', with a warning.",
    ),
    "n_components": Description(
        "int",
        "The centres or random features of an approximation. None means about 4 sqrt(n), from 500 to 4,000; or 500 "
        "for the global part of a local model.",
    ),
    "cell_size": Description(
        "int",
        "About how many rows a cell of the local solver has. None means from 500 to 2,500, the fewer the larger the "
        "table. With one cell, the answer is the exact one.",
    ),
    "time_limit": Description(
        "float or str",
        "The seconds, or a duration such as '10m', within which the fit is planned to end. It uses what it is given, "
        "and warns of what it has to leave out.",
    ),
    "warm_start": Description(
        "bool",
        "Whether ``fit`` starts from the kernel that this estimator has learned or was loaded with, and only adjusts "
        "it. The rows and the levels may be others.",
    ),
    "centers": Description(
        f"{_one_of(choices.CentersName)} or array of shape (centres, features)",
        "Nyström's centres: a uniform sample of the rows, those that randomly pivoted Cholesky picks, or your own.",
    ),
    "route": Description(
        _one_of(choices.RouteName),
        "How an approximation solves its system. 'gram' sums its normal equations in one pass, and 'cg' iterates. "
        "'sampled' corrects a sample's fit, for very many rows. 'tiled' keeps its factors in tiles, for many centres.",
    ),
    "tiles": Description(
        _one_of(choices.TilesName), "Whether an exact solver stores the kernel matrix in Zarr, or recomputes it."
    ),
    "tile_dir": Description("path or URL", "A folder that keeps the kernel matrix for later fits on the same rows."),
    "block_size": Description(
        "int", "The rows on each side of an exact solver's tile, or in a region of a map. None leaves it to the plan."
    ),
    "tol": Description(
        "float",
        "The accuracy to reach. For the squared loss it is the true residual over the norm of y, and for other losses "
        "the duality gap over the objective.",
    ),
    "max_iter": Description(
        "int",
        "The most steps. None means 500 of conjugate gradients for the squared loss, and 300 of Newton's method for "
        "other losses.",
    ),
    "memory_limit": Description(
        "str or int",
        "The most memory that a call adds to the process, in bytes or as text such as '2GB'. None means 70% of what "
        "is free.",
    ),
    "work_dir": Description(
        "path or URL",
        "A folder for scratch files and checkpoints, from which an interrupted fit resumes. None means a temporary "
        "folder.",
    ),
    "random_state": Description(
        "int or numpy.random.RandomState", "The seed of the centres, the random features and the held-out rows."
    ),
    "verbose": Description(
        "int",
        "With 1, progress is shown on standard error. It also goes to the ``krr_dask`` logger, or in a notebook to a "
        "bar, which -1 hides.",
    ),
    "trend": Description(
        f"{_one_of(choices.TrendName)} or list of columns",
        "Unpenalised terms that are fitted jointly with an intercept, as in universal kriging. It needs the squared "
        "loss.",
    ),
    "coordinates": Description(
        _one_of(choices.CoordinatesName),
        "With 'lonlat', the first two features are the longitude and the latitude in degrees. Distances, and "
        "``length_scale``, are then km through the Earth.",
    ),
    "preconditioner": Description(
        _one_of(choices.PreconditionerName),
        "What speeds up the cg solver: a low-rank approximation of the kernel matrix, or Vecchia's approximation from "
        "each row's neighbours. The answer is the same.",
    ),
    "summation": Description(
        _one_of(choices.SummationName),
        "How the cg solver multiplies by the kernel matrix. 'tree' is a fast multipole method, which serves one to "
        "three dimensions in near-linear time. 'regions' divides that among the workers, for maps that outgrow the "
        "driver.",
    ),
    "target_transform": Description(
        _one_of(choices.TransformName),
        "The scale on which to fit a skewed target. Predictions come back in its own units, and estimate the median.",
    ),
    "deviations": Description(
        _one_of(choices.DeviationsName),
        "With 'exact', a cg model's standard deviations are within 5% of the dense solver's. It may be set after the "
        "fit.",
    ),
}
FOR_CLASSIFIERS = {
    "loss": Description(
        f"{_one_of(choices.ClassificationLossName)} or krr_dask.losses.Loss",
        "The loss to minimise. 'logistic' gives probabilities. 'squared' solves all the classes in shared passes, and "
        "is by far the fastest.",
    ),
    "cv": Description(
        "int, float, splitter or pairs of index arrays",
        "A number of shuffled folds, a fraction of the rows to hold out at random, or a scikit-learn splitter. For "
        "the squared loss on the dense solver None leaves one row out at a time, and otherwise it holds out 20%.",
    ),
}
FOR_TUNED = {
    "length_scale": Description(
        f"float, array of shape (features,) or {_one_of(choices.LearnedScaleName)}",
        "A fixed width of the rbf, laplacian or matern kernel. 'auto' learns one from the marginal likelihood, "
        "'per_feature' one for each feature, and 'full' one along each of freely rotated axes; in a sum or a product, "
        "they learn every term's scales and weight. If no penalties and no width are given, None means 'auto' for "
        "those three kernels.",
    ),
    "nu": Description(
        "float or 'auto'", "The smoothness of the matern kernel. 'auto' learns that of every matern term."
    ),
}
FOR_LEARNED = {
    "cv": Description(
        "int, float or splitter",
        "A number of shuffled folds, a fraction of the rows to hold out at random, or a scikit-learn splitter. None "
        "leaves it to the size of the table. Past 3,000 rows, the kernel is learned and any intervals are calibrated "
        "on the first fold alone.",
    ),
    "tol": Description("float", f"{PARAMETERS['tol'].text} None means 1e-4, or 1e-3 if the effort is 'fast'."),
    "multi_class": Description(
        _one_of(choices.MultiClassName),
        f"{PARAMETERS['multi_class'].text} None means 'softmax' for the logistic loss, and otherwise 'ovr'.",
    ),
}

ATTRIBUTES = {
    "classes_": Description("array of shape (classes,)", "The labels, sorted."),
    "feature_importances_": Description(
        "array of shape (columns,)",
        "Each input column's share of the squared change in the predictions when it is shuffled.",
    ),
    "stages_": Description(
        "int",
        "How many models were fitted, each to what the earlier ones left. A global or an additive part counts as one.",
    ),
    "alpha_": Description(_FLOAT_PER_TARGET, "The penalty that was chosen."),
    "gamma_": Description("float or None", "The gamma that was used, if the width is one."),
    "length_scale_": Description("float, array or None", "The length scale that was used, if the width is one."),
    "nu_": Description("float", "The smoothness that was used, if the kernel is one matern term."),
    "log_marginal_likelihood_": Description(
        "float",
        "After ``cv='likelihood'``, its logarithm at the maximum, summed over the targets. With an intercept or a "
        "trend it is the restricted likelihood, which compares only models with the same trend. It is NaN if the "
        "rows gave none.",
    ),
    "kernel_": Description(
        "krr_dask.kernels.Kernel", "The kernel as it was fitted. It sees the coded features, by position."
    ),
    "kernel_weights_": Description(
        "array of shape (targets, terms)", "With ``weights_per_target``, the terms' weights. Each row sums to one."
    ),
    "cv_results_": Description(
        "dict of arrays",
        "An entry for each candidate, under ``alpha``, ``lam``, the width, ``converged`` and the score. The score is "
        "``mse`` for ridge and ``loss`` for other regressions; ``log_loss`` for the logistic loss, and ``error_rate`` "
        "for other classifiers. Keys such as ``mse_std`` and ``mse_per_target`` give its detail.",
    ),
    "dual_coef_": Description(
        "array of shape (centres,) or (centres, targets)",
        "The coefficients of ``X_fit_`` or ``centers_``, for the dense, cg and nystrom solvers. For the local one "
        "they are those of each row in its own cell of the first stage.",
    ),
    "X_fit_": Description(
        "array of shape (rows, features)",
        "The training rows, for the dense and cg solvers, and cell by cell for the local one. Lazy input stays lazy.",
    ),
    "centers_": Description("array of shape (centres, features)", "The centres, for the nystrom solver."),
    "coef_": Description(
        "array of shape (features,) or (targets, features)",
        "The coefficients of explicit features: for the primal solver, random features and the linear kernel.",
    ),
    "intercept_": Description(_FLOAT_PER_TARGET, "The unpenalised constant."),
    "trend_coef_": Description(
        "array of shape (terms,) or (targets, terms)",
        "The coefficients of a ``trend``. Where rows go round the globe, x, y and z of the unit sphere stand in for "
        "the longitude and the latitude.",
    ),
    "signal_variance_": Description(
        _FLOAT_PER_TARGET,
        "For the squared loss, the given or estimated factor on the kernel that scales the error bars.",
    ),
    "solver_": Description("str", "The solver that was used."),
    "n_iter_": Description("int", "The steps that it took."),
    "converged_": Description("bool", "Whether it reached ``tol``."),
    "residual_": Description(_FLOAT_PER_TARGET, "The accuracy that it reached, measured as ``tol`` is."),
    "duality_gap_": Description(_FLOAT_PER_TARGET, "The duality gap at the answer, over the sum of the weights."),
    "residual_check_": Description("dict or None", "How a tree's sums were checked against direct ones."),
    "n_features_in_": Description("int", "The number of columns of X."),
    "feature_names_in_": Description("array of str", "The names of the columns, if X was a data frame."),
}
#: The attributes that any estimator may have.
_SHARED_ATTRIBUTES = (
    *("dual_coef_", "X_fit_", "centers_", "coef_", "intercept_"),
    *("solver_", "n_iter_", "converged_", "residual_", "duality_gap_", "residual_check_"),
    *("n_features_in_", "feature_names_in_"),
)
TUNED_ATTRIBUTES = ("alpha_", "gamma_", "length_scale_", "nu_", "kernel_", "cv_results_")
LEARNED_ATTRIBUTES = ("feature_importances_", "stages_", "alpha_", "kernel_", "cv_results_")
REGRESSION_ATTRIBUTES = ("trend_coef_", "signal_variance_")


def _entry(heading: str, text: str) -> str:
    indent = " " * 4
    body = textwrap.fill(text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    return f"{heading}\n{body}"


def _section(title: str, entries: Sequence[str]) -> str:
    return "\n".join([title, "-" * len(title), *entries])


def documented(*variants: Mapping[str, Description], attributes: Sequence[str]) -> Callable[[_Class], _Class]:
    """Return a decorator that puts the sections Parameters and Attributes before the Examples of a class's docstring.

    The parameters and their defaults are the constructor's. Each of ``variants`` overrides the texts before it, and
    ``attributes`` are those that the class has beyond the shared ones.
    """
    descriptions = dict(PARAMETERS)
    for variant in variants:
        descriptions.update(variant)

    def decorate(estimator: _Class) -> _Class:
        if estimator.__doc__ is None:  # python -OO
            return estimator
        parameters = [
            _entry(f"{name} : {descriptions[name].type}, default={parameter.default!r}", descriptions[name].text)
            for name, parameter in inspect.signature(estimator).parameters.items()
        ]
        fitted = [
            _entry(f"{name} : {description.type}", description.text)
            for name, description in ATTRIBUTES.items()
            if name in attributes or name in _SHARED_ATTRIBUTES
        ]
        introduction, heading, examples = inspect.cleandoc(estimator.__doc__).partition("Examples\n--------")
        sections = [_section("Parameters", parameters), _section("Attributes", fitted), heading + examples]
        estimator.__doc__ = introduction + "\n\n".join(sections)
        return estimator

    return decorate
