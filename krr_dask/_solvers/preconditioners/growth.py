"""The preconditioner's cost model: its rank, its precision and its shifts. The clock plays no part."""

import math

import numpy as np

from krr_dask import _costs as costs
from krr_dask._linalg.factor import CHOLESKY_SHIFTS
from krr_dask._operators.rows import RowStore
from krr_dask._runtime.context import Context
from krr_dask._solvers.preconditioners.base import ShiftedSystem
from krr_dask._solvers.preconditioners.factor import LowRankFactor
from krr_dask._tiles.bfloat16 import HAS_PRODUCTS
from krr_dask._types import Array, Precision

_LIKELY_STEPS = 70


def usual_rank(rows: float, most: int) -> float:
    """Return about the rank at which the factor stops repaying its cost, up to ``most``.

    The optimum is flat: a third more or less changes little.
    """
    return min(most, 2000 + 4 * math.sqrt(rows))


def _expected_steps(drop: float, alpha: float, reduction: float) -> float:
    """Return CG's classical bound on its steps.

    ``drop`` is the trace that a pivot removes, which tracks the largest eigenvalue that is still left.
    """
    return 0.42 * math.log(2 / reduction) * math.sqrt(1 + drop / max(alpha, 1e-300))


class Growth:
    """Follows a factor panel by panel, and weighs the cost of the next against the steps of CG that it would save."""

    def __init__(self, context: Context, system: ShiftedSystem, max_rank: int, factor_bytes: float) -> None:
        shifts, top = system.shifts, system.top
        self._system, self._max_rank, self._factor_bytes = system, max_rank, factor_bytes
        self._alpha = float(shifts.min())
        self._top = top
        self._reduction = system.reduction
        self._step_seconds = system.pass_seconds + costs.STEP
        self._steps = math.inf
        self._misses = 0
        #: After the last panel: the rank, the mean diagonal entry left, and what each new column took off the trace.
        self._rank, self._left, self._drop = 0, 0.0, 0.0
        #: The power of the rank by which that entry last fell.
        self._decay = 0.0
        distinct = len(np.unique(shifts))
        threads = context.runner.threads
        # Of a path's columns, half are still open in an average step.
        self._columns = len(shifts) if distinct == 1 else len(shifts) / 2
        # All other threads wait while the driver decomposes the Gram matrix, and while it applies the result.
        self._waiting = threads / context.budget.threads
        self._decomposing = (2 + min(distinct, CHOLESKY_SHIFTS)) * self._waiting
        self._solving = threads * costs.TRIANGLE_ENTRY * min(distinct, 2)
        # The Woodbury identity cancels down to the shift, so the factor's precision sets the least one.
        self._first_precision: Precision = np.float32 if self._alpha > 2e-7 * top else np.float64
        self._least_shift = 8 * float(np.finfo(self._first_precision).eps) * top

    def start(self, rows: RowStore) -> LowRankFactor:
        """Return a factor of rank zero, in the precision that the least shift needs."""
        factor = LowRankFactor(self._system.kernel, rows, self._system.scale, self._first_precision)
        self._left = factor.remaining.mean()
        return factor

    def goes_on(self, factor: LowRankFactor, resident: bool) -> bool:
        """Set the precision of the next panel, and return whether it would repay its cost. Call it after each panel."""
        rank, before = self._rank, self._left
        self._rank = factor.rank
        self._left = factor.remaining.mean()
        self._drop = max(before - self._left, 0) * len(factor.remaining) / (factor.rank - rank)
        finally_left = 0.0
        if rank and self._left > 0:  # the decay so far as a power of the rank, with a margin because it steepens
            self._decay = math.log(before / self._left, factor.rank / rank)
            finally_left = self._left * (factor.rank / self._max_rank) ** (1.5 * self._decay)
        self._coarsen(factor, factor.rank - rank, finally_left)
        return self._pays(factor, factor.rank - rank, resident)

    @property
    def usually_left(self) -> float:
        """The mean diagonal entry that the factor would leave at its usual rank, if it went on as it has."""
        usual = usual_rank(self._system.rows.count, self._max_rank)
        return float(self._left * min(self._rank / usual, 1) ** self._decay)

    @property
    def steps_seconds(self) -> float:
        """About the time that CG's steps would take on one core, with the factor as it is."""
        return min(self._steps, 2 * _LIKELY_STEPS) * self._step_seconds

    def _coarsen(self, factor: LowRankFactor, added: int, finally_left: float) -> None:
        """Lower the precision of later panels, once its errors would stay below what the last panel will leave."""
        rows = len(factor.remaining)
        least = 1e-6 * math.sqrt(self._top * min(self._drop, self._left * rows / added))
        if factor.precision is np.float64 and least < self._alpha + 3 * finally_left:
            self._least_shift = max(least, self._least_shift)
            factor.use_float32()
        crowded = 4 * rows * usual_rank(rows, self._max_rank) > self._factor_bytes
        # bfloat16 leaves errors of about 1e-4 of what a panel explains, in every later panel's entries.
        is_fine = factor.precision is np.float32 and not factor.bfloat16 and self._left < 200 * finally_left
        if is_fine and (crowded or HAS_PRODUCTS):
            factor.use_bfloat16()

    def _pays(self, factor: LowRankFactor, added: int, resident: bool) -> bool:
        """Return whether to go on, judging by whether the last ``added`` columns saved more time than they took."""
        rows = len(factor.remaining)
        byte = costs.FACTOR_BYTE if resident else costs.FILED_FACTOR_BYTE
        entry = 2 * (factor.entry_bytes * byte + (self._columns - 1) / costs.FLOPS)
        applying = added * (rows * entry + factor.rank * self._solving)
        self._step_seconds += applying
        operations = factor.row_bytes / 2 if HAS_PRODUCTS else max(factor.row_bytes / 2, 2 * factor.rank)
        making = rows * operations + self._decomposing * factor.rank**2
        cost = added * (making / costs.FLOPS + rows * costs.PANEL_ENTRY)
        earlier = self._steps
        self._steps = _expected_steps(self._drop, self._alpha, self._reduction)
        # At a tiny penalty the bound is far too gloomy, but the share that a panel takes off it is still right.
        saving = min(self._steps, _LIKELY_STEPS) * ((earlier / self._steps - 1) * self._step_seconds - applying)
        self._misses = self._misses + 1 if saving < cost else 0
        return self._misses < (2 if self._steps > _LIKELY_STEPS else 1)

    def shifts(self, penalties: Array) -> Array:
        """Return a shift for each penalty. A few stand in for many, if that costs less than an eigendecomposition."""
        shifts = np.maximum(penalties + self._left, self._least_shift)
        if len(np.unique(shifts)) <= CHOLESKY_SHIFTS or self._rank == 0:
            return shifts
        # Shifts below the largest eigenvalue that the factor leaves are all as good as each other.
        logs = np.log(shifts + min(self._drop / 2, 10 * self._left))
        anchors = logs.min() + np.ptp(logs) * np.arange(CHOLESKY_SHIFTS) / (CHOLESKY_SHIFTS - 0.5)
        nearest = anchors[np.abs(logs[:, None] - anchors).argmin(axis=1)]
        steps = _expected_steps(math.exp(np.abs(logs - nearest).max()), 1, self._reduction)
        added = (3 + max(0, steps - self._steps)) * self._step_seconds
        return np.exp(nearest) if added < costs.EIGEN * self._rank**3 / costs.FLOPS * self._waiting else shifts
