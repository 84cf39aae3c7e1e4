"""A training problem: checked and surveyed, and ready for a solver."""

import dataclasses
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_random_state

from krr_dask._data.location import Location
from krr_dask._data.rows import Block, Rows
from krr_dask._data.scaler import Scaler
from krr_dask._formats.identity import settings_identity
from krr_dask._plan.sizes import Plan
from krr_dask._runtime.context import Context, digest
from krr_dask._settings import Settings
from krr_dask._solvers.exact import kernel_identity
from krr_dask._training.survey import Survey, survey
from krr_dask._types import Array
from krr_dask.errors import ApproximationWarning, InputError
from krr_dask.losses import Poisson

_log = logging.getLogger("krr_dask")


@dataclass(frozen=True)
class Data:
    """Rows as the caller gives them. With classes, y is one column of positions in ``classes``."""

    rows: Rows
    classes: Array | None = None
    #: Features that standardising leaves alone.
    unscaled: Array | None = None

    @property
    def outputs(self) -> int:
        if self.classes is None:
            return self.rows.targets
        return 1 if len(self.classes) == 2 else len(self.classes)


@dataclass(frozen=True)
class Problem:
    #: With one column of y for each output; a class is +1 against -1 for the rest.
    rows: Rows
    settings: Settings
    plan: Plan
    survey: Survey
    scaler: Scaler | None
    features: int
    classes: Array | None
    seed: int

    def alphas(self) -> Array:
        settings, targets = self.settings, self.rows.targets
        given = settings.alpha if settings.lam is None else np.multiply(settings.lam, self.survey.weight)
        return np.broadcast_to(np.asarray(1.0 if given is None else given, dtype=float), targets).copy()


def _numbered(block: Block) -> Block:
    index = block.index[:, None].astype(float)
    return block.replace(
        X=sparse.hstack([block.X, index], format="csr") if sparse.issparse(block.X) else np.hstack([block.X, index])
    )


def _signed(block: Block, factors: Array) -> Block:
    codes = block.y[:, 0].astype(np.intp)
    own = np.arange(len(factors))[-1 if len(factors) == 2 else 0 :]
    return block.replace(y=np.where(codes[:, None] == own, 1.0, -1.0), w=block.w * factors[codes])


def _class_factors(class_weight: Any, classes: Array, totals: Array) -> Array:
    if class_weight is None:
        return np.ones(len(classes))
    if class_weight == "balanced":
        return np.divide(totals.sum() / np.count_nonzero(totals), totals, out=np.zeros(len(classes)), where=totals > 0)
    known = {label: position for position, label in enumerate(classes.tolist())}
    known |= {str(label): position for label, position in known.items()}
    factors = np.ones(len(classes))
    for label, factor in class_weight.items():
        position = known.get(label, known.get(str(label)))
        if position is None or not (isinstance(factor, int | float | np.number) and 0 <= factor < np.inf):
            raise InputError(
                f"class_weight has {label!r}: {factor!r}. Give weights of zero or more to the classes "
                f"{classes.tolist()}."
            )
        factors[position] = factor
    return factors


def _announce(plan: Plan, settings: Settings) -> None:
    size = f" with {plan.components:,} components" if plan.approximate else ""
    _log.info("Solver: %s%s, because %s.", plan.solver, size, plan.reason)
    if plan.approximate and settings.solver == "auto":
        warnings.warn(
            f"The model is a Nyström approximation{size}, because {plan.reason}. Set solver='exact' for the exact "
            "answer, or solver='nystrom' to accept this one.",
            ApproximationWarning,
            stacklevel=2,
        )


@contextmanager
def prepared(
    context: Context, data: Data, settings: Settings, plan: Plan, extra: Any = None
) -> Iterator[tuple[Context, Problem]]:
    """Survey the rows, and open checkpoints that belong to just these rows and settings, and ``extra``."""
    _announce(plan, settings)
    rows, loss, classes, features = data.rows, settings.make_loss(), data.classes, data.rows.features
    own_folder = settings.work_dir is not None and not context.journal.lasting
    count = 0 if classes is None else len(classes)
    # With an intercept a shift does not change a linear model, but far from zero its kernel cancels all digits.
    shiftable = (
        settings.kernel == "linear" and settings.fit_intercept and plan.solver != "primal" and rows.sparse_width is None
    )
    facts = survey(context, rows, loss, count, settings.standardize or shiftable, own_folder)
    scaler = facts.scaler(rows.sparse_width is not None, data.unscaled) if settings.standardize else None
    if scaler is None and shiftable and np.abs(facts.x_mean).max() > 100 * facts.x_deviation.min():
        scaler = Scaler(facts.x_mean, np.ones(features))
    if classes is not None:
        factors = _class_factors(settings.class_weight, classes, facts.class_totals)
        if np.count_nonzero(factors * facts.class_totals) < 2:
            raise InputError("A classifier needs at least two classes with weight, but y has only one class.")
        rows = rows.map(partial(_signed, factors=factors), targets=data.outputs)
        ones = np.ones(data.outputs)
        facts = dataclasses.replace(
            facts, weight=float(factors @ facts.class_totals), y_mean=0 * ones, y_deviation=ones
        )
    if isinstance(loss, Poisson) and settings.fit_intercept and not facts.y_mean.all():
        raise InputError(
            "Every count of a target is zero, so its Poisson rate has no finite logarithm. Leave that target out."
        )
    if settings.kernel == "precomputed":
        rows = rows.map(_numbered, features=features + 1)

    def problem(inner: Context) -> Problem:
        # The seed is checkpointed, so that a fit without a random_state resumes with the same draws.
        seed = inner.once("seed", lambda _: {"seed": check_random_state(settings.random_state).randint(2**31 - 1)})[
            "seed"
        ]
        return Problem(rows, settings, plan, facts, scaler, features, classes, int(seed))

    if not own_folder:
        yield context, problem(context)
        return
    kernel = kernel_identity(settings.make_kernel(features), rows.block(0).X)
    key = digest(facts.fingerprint, rows.count, kernel, settings_identity(settings), plan.solver, plan.route, extra)
    with context.checkpointed(Location.of(settings.work_dir) / f"fit-{key}") as inner:
        yield inner, problem(inner)
