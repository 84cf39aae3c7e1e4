"""Any convex loss as a series of weighted ridge problems, on whichever solver the plan chose.

Newton's method with a line search, warm-started by a falling penalty. A loss with kinks is replaced by
its Moreau envelope, whose width falls until the duality gap of the *true* objective meets the tolerance.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Rows
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sum_blocks
from krr_dask._runtime.stages import CheckpointedLoop
from krr_dask._settings import Settings
from krr_dask._solvers.base import RidgeProblem, Solution, Solver
from krr_dask._solvers.newton import rowwise
from krr_dask._solvers.newton.line_search import line_search
from krr_dask._types import Array, State

DEFAULT_STEPS = 300
#: The factors by which the penalty and the width fall.
_FALL = 10.0
_NARROWING = 3.0
#: The width falls once a step promises less than this share of the envelope's distance from the loss. Narrowing
#: sooner or further leaves rows off the curved part, and each then cuts a later step short.
_SETTLED = 0.03
#: Rows with less than this share of the mean curvature enter the ridge problem by their gradient alone.
_FLAT = 1e-8


@dataclass(frozen=True)
class _NewtonIterate(Record):
    coefficients: Array = stored("coefficients")
    image: Array = stored("image")
    intercept: float = stored("intercept")
    penalty: float = stored("penalty")
    width: float = stored("width")
    history: Array = stored("history")
    #: The objective at the start, and what the last step took off it.
    first: float = stored("first", 0.0)
    decrease: float = stored("decrease", math.inf)
    steps: int = stored("steps", 0)
    #: Steps since the penalty or the width last fell, and those in a row that gained nothing.
    age: int = stored("age", 0)
    idle: int = stored("idle", 0)


@dataclass(frozen=True)
class _Status:
    """Where an iterate stands: the rows' sums, the objective's size, the gap allowed, and the envelope's part of it."""

    totals: State
    size: float
    allowed: float
    slack: float


class Newton:
    """Minimises ``sum(w loss(f, y)) + alpha |f|^2`` for the single target of ``rows``."""

    _context: Context

    def __init__(self, solver: Solver, rows: Rows, settings: Settings, alpha: float, spread: float) -> None:
        self._solver = solver
        self._rows = rows
        self._settings = settings
        self._loss = settings.make_loss()
        self._alpha, self._spread = alpha, spread

    def _scored(self, images: Array, intercepts: list[float]) -> Rows:
        return self._solver.scored(self._context, self._rows, images, np.array(intercepts), keep=True)

    def _measured(self, scored: Rows, width: float) -> State:
        return sum_blocks(
            self._context, self._near(scored, width), rowwise.measure, self._loss, width, row_seconds=costs.LOSS_ROW
        )

    def _near(self, scored: Rows, width: float) -> Rows:
        """Return the rows with the far targets of a regression pulled in, as ``rowwise.tamed`` describes."""
        if self._settings.classifies:
            return scored
        return scored.map(partial(rowwise.tamed, smooth=self._loss.smoothed(width), reach=100 * self._spread))

    def _start(self, warm: Array | None) -> _NewtonIterate:
        """Return the first iterate: the warm start, or else the best constant with a raised penalty."""
        context = self._context
        zeros = np.zeros((self._solver.size, 1))
        width = 0.0
        if self._loss.smoothed(math.inf) is not self._loss:  # start with the curved part as wide as the targets
            steep = sum_blocks(
                context, self._rows, rowwise.steepness, self._loss, self._spread, row_seconds=costs.LOSS_ROW
            )
            width = self._spread * steep["weight"] / (steep["rise"] or steep["weight"])
        if warm is not None:
            image = self._solver.next_image(warm[:-1])
            return _NewtonIterate(warm[:-1], image, warm[-1, 0], self._alpha, width, history=np.zeros(0))
        intercept = 0.0
        if self._settings.fit_intercept:
            for sign in (1.0, -1.0):
                along = self._rows.map(partial(rowwise.constant_values, values=np.array([intercept, sign])))
                intercept += sign * line_search(context, along, self._loss.smoothed(width), 0, 0)[0]
        totals = self._measured(self._rows.map(partial(rowwise.constant_values, values=np.array([intercept]))), width)
        penalty = max(self._alpha, 1e-3 * totals["curvature"] / 2)
        return _NewtonIterate(zeros, zeros, intercept, penalty, width, history=np.zeros(0), first=totals["value"])

    def _gap(self, now: _NewtonIterate, scored: Rows, totals: State) -> float:
        """Return the duality gap: the primal objective less the dual at the loss's slopes."""
        solver = self._solver
        smooth = self._loss.smoothed(now.width)
        dual = solver.with_multipliers(self._near(scored, now.width), self._alpha * now.coefficients)
        dual = dual.map(partial(rowwise.dual_point, smooth=smooth, flat=_FLAT * totals["curvature"] / totals["weight"]))
        apart = solver.represent(self._context, dual) / self._alpha - now.coefficients
        sums = sum_blocks(self._context, dual, rowwise.slack, self._loss, now.width, row_seconds=costs.LOSS_ROW)
        gap = sums["slack"] + self._alpha * float(np.vdot(apart, solver.next_image(apart)))
        # With an intercept the slopes must sum to zero. What they miss by is charged to second order.
        if self._settings.fit_intercept and abs(sums["slope"]) > 1e-13 * totals["pull"]:
            gap += sums["slope"] ** 2 / max(2 * totals["curvature"], 1e-300)
        return max(gap, 0.0)

    def _step(
        self, now: _NewtonIterate, scored: Rows, totals: State, narrow: bool, allowed_gap: float
    ) -> tuple[_NewtonIterate, Rows]:
        """Return the iterate after one Newton step and its line search, and the rows scored there.

        ``narrow`` also lowers the envelope's width. The ridge problem is solved to ``allowed_gap``.
        """
        solver = self._solver
        smooth = self._loss.smoothed(now.width)
        width = now.width / _NARROWING if narrow else now.width
        damping = 0.0
        if totals["curvature"] == 0:  # no row is curved, so nothing holds the step
            damping = (totals["pull"] / totals["weight"] or 1.0) / self._spread
        # After a narrowing most rows lie off the curved part. Keeping them on it predicts the new solution.
        sharpen = _NARROWING if narrow and self._loss.smoothed(width) is not self._loss else 1.0
        flat = _FLAT * totals["curvature"] / totals["weight"]
        model = scored.map(partial(rowwise.quadratic_model, smooth=smooth, sharpen=sharpen, damping=damping, flat=flat))
        problem = RidgeProblem(
            model,
            np.array([[now.penalty]]),
            self._settings.tol,
            start=now.coefficients,
            start_intercept=now.intercept,
            gap=allowed_gap,
        )
        target = solver.solved(self._context, f"step{now.steps}", problem)
        direction = target.coefficients - now.coefficients
        shift = float(target.intercept[0] - now.intercept)
        # With kinks, one step's target differs from the last in few rows, which makes its image cheap.
        image = solver.next_image(target.coefficients) - now.image if now.width else solver.next_image(direction)
        both = self._scored(np.hstack([now.image, image]), [now.intercept, shift])
        linear, quadratic = (
            2 * now.penalty * float(np.vdot(vector, image)) for vector in (now.coefficients, direction)
        )
        length, slope = line_search(self._context, both, self._loss.smoothed(width), linear, quadratic)
        after = now.replace(
            coefficients=now.coefficients + length * direction,
            image=now.image + length * image,
            intercept=now.intercept + length * shift,
            width=width,
            # A short step understates what is left to gain, so this is the full step's promise.
            decrease=-slope * max(length, 1) / 2,
            steps=now.steps + 1,
            age=0 if narrow else now.age + 1,
            idle=now.idle + 1 if length == 0 else 0,
        )
        if solver.keeps_scores:
            return after, both.map(partial(rowwise.moved, length=length))
        return after, self._scored(after.image, [after.intercept])

    def _status(self, now: _NewtonIterate, scored: Rows) -> _Status:
        totals = self._measured(scored, now.width)
        objective = totals["value"] + self._alpha * float(np.vdot(now.coefficients, now.image))
        size = max(abs(objective), 1e-6 * (now.first - objective), 1e-300)
        return _Status(totals, size, self._settings.tol * size, max(totals["slack"], 0.0))

    def _relaxed(self, now: _NewtonIterate, status: _Status) -> _NewtonIterate:
        """Return the iterate with a smaller penalty, once the steps at this one have settled."""
        if now.penalty > self._alpha and (now.decrease < 0.02 * status.size or now.age >= 3):
            return now.replace(penalty=max(self._alpha, now.penalty / _FALL), age=0, decrease=0.1 * status.size)
        return now

    def _may_be_done(self, now: _NewtonIterate, status: _Status) -> bool:
        """Return whether the gap is worth its pass. It cannot be small while steps still gain much."""
        gains_little = now.decrease <= max(1e4 * status.allowed, 0.01 * status.size)
        at_true_objective = now.penalty == self._alpha and status.slack <= status.allowed
        return bool((at_true_objective and gains_little) or status.totals["pull"] == 0)

    def _advance(self, now: _NewtonIterate, scored: Rows, status: _Status, gap: float) -> tuple[_NewtonIterate, Rows]:
        """Take one step, whose ridge problem is solved no better than is useful."""
        settled = now.decrease < _SETTLED * status.slack and now.age > 0
        narrow = now.penalty == self._alpha and status.slack > status.allowed / 2 and settled
        inner = 0.01 * (status.slack if narrow else min(now.decrease, status.size))
        if math.isfinite(gap):
            inner *= max(min(1.0, status.allowed / gap), 1e-6)
        return self._step(now, scored, status.totals, narrow, inner * 1e-4**now.idle)

    def run(self, context: Context, warm: Array | None = None) -> Solution:
        """Iterate until the duality gap meets the tolerance. ``warm`` has coefficients and then an intercept."""
        self._context = context
        loop = CheckpointedLoop(context, "newton", _NewtonIterate)
        with context.progress.stage("Newton steps"):
            now = loop.resume(partial(self._start, warm), lambda state: state.steps)
            scored = self._scored(now.image, [now.intercept])
            while True:
                status = self._status(now, scored)
                now = self._relaxed(now, status)
                out_of_steps = now.steps >= (self._settings.max_iter or DEFAULT_STEPS) or now.idle >= 3
                gap = (
                    self._gap(now, scored, status.totals)
                    if out_of_steps or self._may_be_done(now, status)
                    else math.inf
                )
                estimate = min(gap, status.slack + now.decrease, status.size) / status.size
                now = now.replace(history=np.append(now.history, gap / status.size if math.isfinite(gap) else estimate))
                if gap <= status.allowed or out_of_steps:
                    break
                now, scored = self._advance(now, scored, status, gap)
                loop.record(now, f"step {now.steps}, relative gap about {estimate:.1e}", inner=f"step{now.steps - 1}")
        return Solution(
            coefficients=now.coefficients,
            intercept=np.array([now.intercept]),
            residual=np.array([gap / status.size]),
            gap=np.array([gap / status.totals["weight"]]),
            converged=np.array([gap <= status.allowed]),
            signal=np.full(1, np.nan),
            steps=max(now.steps, 1),
            history=now.history,
        )
