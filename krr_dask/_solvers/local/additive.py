"""A sum of piecewise linear functions of single features, which all the rows share.

A cell has too few rows to show a sharp effect of one feature in a noisy table, such as that of one amount of money.
This part is a generalised additive model. Each function has a random-walk prior, whose variance the evidence chooses
(MacKay, 1992). The cells' left-out predictions are one more regressor, so that the cells give way where it does better.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from krr_dask import _costs as costs
from krr_dask._data.rows import Block
from krr_dask._data.shuffle import drawn
from krr_dask._linalg.threads import serial_blas
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import add_states, sample, sum_blocks
from krr_dask._solvers.local.cell_solvers import CellSolver
from krr_dask._solvers.local.records import GROUP, HELD_OUT
from krr_dask._solvers.local.table import CellTable
from krr_dask._tiles.base import spans
from krr_dask._tiles.warps import Knots
from krr_dask._types import Array, State

#: The most knots of one feature and of all together, the most features, and the most rows that it is fitted on.
_FEATURE_KNOTS, MOST_KNOTS, MOST_FEATURES, MOST_ROWS = 128, 800, 300, 1_000_000
_SAMPLED_VALUES, _VALUES_AT_ONCE = 1 << 20, 1 << 17
_EVIDENCE_STEPS = 6
#: The prior variances of a rise from knot to knot, as shares of a row's noise: the first, and about the least.
_FIRST_VARIANCE, _LEAST_VARIANCE = 1e-3, 1e-5


def _hats(knots: Knots, X: Array) -> sparse.csr_matrix:
    """Return each row's share of each knot. A feature's first knot is left out, so that zeros of one-hot text are."""
    below, shares = knots.located(X)
    values = np.stack([np.where(below == knots.starts[:-1], 0, 1 - shares), shares], axis=-1)
    columns = np.stack([below, below + 1], axis=-1)
    is_kept = values > 0
    offsets = np.append(0, is_kept.sum(axis=(1, 2)).cumsum())
    return sparse.csr_matrix((values[is_kept], columns[is_kept], offsets), (len(X), len(knots.places)))


@dataclass(frozen=True)
class AdditivePart(Record):
    knots: Array = stored("additive_knots")
    starts: Array = stored("additive_starts")
    #: By knot and output.
    values: Array = stored("additive_values")
    intercept: Array = stored("additive_intercept")

    def __call__(self, X: Array) -> Array:
        knots = Knots(self.knots, self.starts)
        out = np.empty((len(X), len(self.intercept)))
        for rows in spans(len(X), max(1, _VALUES_AT_ONCE // X.shape[1])):
            out[rows] = _hats(knots, X[rows]) @ self.values + self.intercept
        return out

    @cached_property
    def _rises(self) -> tuple[Knots, Array]:
        knots = Knots(self.knots, self.starts)
        return knots, np.diff(self.values, axis=0)[knots.pieces]

    def by_ramps(self, X: Array) -> Array:
        """Return the same values from every piece's rise, which suits a few rows. It is traceable."""
        knots, rises = self._rises
        return knots.ramps(X) @ rises + self.intercept


@dataclass(frozen=True)
class AdditiveFit(AdditivePart):
    #: The weight that the cells' predictions have beside it.
    cell_weight: float = stored("cell_weight")

    def part(self, factor: float) -> AdditivePart:
        """Return the part alone, times a factor."""
        return AdditivePart(self.knots, self.starts, factor * self.values, factor * self.intercept)


def _knots_of(X: Array) -> Knots:
    """Return every distinct value of a feature that has few, and else quantiles of its rows and of those values."""
    distinct = [np.unique(column) for column in X.T]
    counts = np.array([len(values) for values in distinct])
    most = next(most for most in range(_FEATURE_KNOTS, 1, -1) if _knot_counts(counts, most).sum() <= MOST_KNOTS)
    levels = np.linspace(0, 1, max(2, most // 4))
    for feature in np.flatnonzero(counts > most):
        sources = X[:, feature], distinct[feature]
        distinct[feature] = np.unique([np.quantile(values, levels, method="nearest") for values in sources])
    return Knots.of(distinct)


def _knot_counts(distinct: Array, most: int) -> Array:
    return np.where(distinct <= most, distinct, max(2, most // 2))


def _moments(block: Block, solver: CellSolver, fit: AdditiveFit, share: float, with_held_out: bool) -> State:
    """Return the sums of the least-squares problem whose answer is the next fit. The block has solved records."""
    layout = solver.layout
    is_used = with_held_out | (block.X[:, HELD_OUT] == 0)
    solved = block.X[is_used & drawn(block.index, share, 15)]
    sums: State = {}
    for rows in spans(max(len(solved), 1), max(1, _VALUES_AT_ONCE // layout.features)):
        hats = _hats(Knots(fit.knots, fit.starts), solved[rows, layout.X])
        left_out = solved[rows, GROUP - layout.targets : GROUP]
        f = fit.cell_weight * left_out + hats @ fit.values + fit.intercept
        change, w = solver.unexplained(solved[rows, layout.y], solved[rows, layout.w], f)
        others = np.column_stack([np.ones(len(w)), left_out, f + change - left_out])
        weighted = hats.T @ sparse.diags(w)
        part = {
            "hats": (weighted @ hats).toarray(),
            "across": weighted @ others,
            "others": others.T @ (w[:, None] * others),
            "rows": np.array(float(len(w))),
        }
        sums = add_states(sums, part)
    return sums


def _solved(sums: State, fit: AdditiveFit) -> AdditiveFit:
    """Return the posterior mean. Its unknowns are the rises from knot to knot, and last the intercept."""
    targets = len(fit.intercept)
    pieces = np.diff(fit.starts) - 1
    to_values = block_diag(*(np.tri(count + 1, count, -1) for count in pieces), 1.0)
    across, others = sums["across"], sums["others"]
    gram = to_values.T @ np.block([[sums["hats"], across[:, :1]], [across[:, :1].T, others[:1, :1]]]) @ to_values
    by_cells, by_errors = np.hsplit(to_values.T @ np.vstack([across[:, 1:], others[:1, 1:]]), 2)
    cell_squares, error_squares = np.split(others.diagonal()[1:], 2)
    products = others.diagonal(targets)[1:]
    precisions = np.divide(sums["rows"], error_squares, out=np.zeros(targets), where=error_squares > 0)
    owners = np.repeat(np.arange(len(pieces)), pieces)
    unit = sums["rows"] / others[0, 0]
    variances = np.full(len(pieces), _FIRST_VARIANCE * unit)
    for _ in range(_EVIDENCE_STEPS):
        covariance = np.linalg.inv(gram + np.diag(np.append(1 / variances[owners], 0)))
        of_cells, of_errors = covariance @ by_cells, covariance @ by_errors
        unexplained = precisions @ (cell_squares - np.sum(by_cells * of_cells, axis=0))
        change = precisions @ (products - np.sum(by_cells * of_errors, axis=0)) / (unexplained + 1)
        rises = of_errors - change * of_cells
        determined = np.bincount(owners, 1 - covariance.diagonal()[:-1] / variances[owners], len(pieces))
        squares = np.bincount(owners, rises[:-1] ** 2 @ precisions / targets, len(pieces))
        variances = (squares + _LEAST_VARIANCE * unit) / (determined + 0.3)
    values = to_values @ rises
    return fit.replace(values=values[:-1], intercept=values[-1], cell_weight=1 + change)


def stepped(
    context: Context, solved: CellTable, solver: CellSolver, fit: AdditiveFit, with_held_out: bool
) -> AdditiveFit:
    """Take one step of Newton's method, which for least squares is the whole way."""
    rows = solved.as_rows()
    sums = sum_blocks(
        context, rows, _moments, solver, fit, MOST_ROWS / rows.count, with_held_out, row_seconds=costs.ADDITIVE_ROW
    )
    with serial_blas():
        return _solved(sums, fit)


def fit_additive(context: Context, solved: CellTable, solver: CellSolver, steps: int, seed: int) -> AdditiveFit:
    """Fit it beside a validated stage, by so many steps of Newton's method on the rows that are not held out."""
    layout = solver.layout
    knots = _knots_of(sample(context, solved.as_rows(), _SAMPLED_VALUES // solved.width, seed).X[:, layout.X])
    zeros = np.zeros((len(knots.places), layout.targets))
    fit = AdditiveFit(knots.places, knots.starts, zeros, zeros[0], cell_weight=1.0)
    for _ in range(steps):
        fit = stepped(context, solved, solver, fit, with_held_out=False)
    return fit
