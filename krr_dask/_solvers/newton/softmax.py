"""The softmax loss, as a series of ridge problems that each serve all the classes.

A row's curvature is a matrix, for which one number stands in, so the classes share their passes and factors. What that
loses is made up by minimising the true objective over each new direction together with the last few steps.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from scipy.special import log_softmax, softmax, xlogy

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, Rows
from krr_dask._plan.shape import SOFTMAX_LAYERS
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import add_states, sum_blocks
from krr_dask._runtime.stages import CheckpointedLoop
from krr_dask._settings import Settings
from krr_dask._solvers.base import RidgeProblem, Solution, Solver
from krr_dask._solvers.newton.method import DEFAULT_STEPS
from krr_dask._tiles.base import spans
from krr_dask._types import Array, State

#: Earlier steps that are mixed with a new direction. Beside them and that direction, the model is a layer too.
_REMEMBERED = SOFTMAX_LAYERS - 2
#: Sums over a block take about this many of its values at a time, since they make several copies of them.
_PIECE_VALUES = 1 << 17
_LEAST_CURVATURE, _TETHER = 1e-9, 0.3


@dataclass(frozen=True)
class _SoftmaxIterate(Record):
    #: Along the first axis: the model, and then its last steps.
    coefficients: Array = stored("coefficients")
    images: Array = stored("images")
    intercepts: Array = stored("intercepts")
    history: Array = stored("history")
    objective: float = stored("objective", math.inf)
    decrease: float = stored("decrease", math.inf)
    #: Steps in a row that gained nothing.
    idle: int = stored("idle", 0)


def _values(block: Block) -> Array:
    """Return the block's ``f`` with axes for the row, the layer and the class."""
    assert block.f is not None
    return block.f.reshape(len(block), -1, block.y.shape[1])


def _in_pieces(block: Block, function: Callable[..., State], *arguments: Array) -> State:
    """Sum the function over a few of the block's rows at a time."""
    assert block.f is not None
    pieces = spans(len(block), max(1, _PIECE_VALUES // block.f.shape[1]))
    return reduce(add_states, (function(block.take(rows), *arguments) for rows in pieces))


def _quadratic_model(block: Block) -> Block:
    """Return the block as rows of the ridge problem that models the loss, with one curvature for all the classes."""
    f = _values(block)[:, 0]
    p = softmax(f, axis=1)
    slope = p - (block.y > 0)
    # A confident mistake has little curvature, and would ask for an endless step.
    curvature = np.maximum(2 * p * (1 - p), np.abs(slope) / 4).max(axis=1) + _LEAST_CURVATURE
    return block.replace(f=f, y=f - slope / curvature[:, None], w=block.w * curvature / 2)


def _along(block: Block, lengths: Array) -> State:
    """Return the loss after steps of these lengths along the layers, with its derivatives in the lengths."""
    block = block.take(block.w > 0)
    values = _values(block) if len(block) else np.empty((0, len(lengths), block.y.shape[1]))
    is_true_class = block.y > 0
    logs = log_softmax(lengths @ values, axis=1)
    directions = values[:, 1:]
    p = np.exp(logs)
    centred = directions - directions @ p[:, :, None]
    return {
        "value": -block.w @ (logs * is_true_class).sum(axis=1),
        "gradient": -block.w @ (centred @ is_true_class[:, :, None])[:, :, 0],
        "hessian": np.tensordot(centred * (block.w[:, None] * p)[:, None], centred, ([0, 2], [0, 2])),
    }


def _dual_point(block: Block) -> Block:
    """Return the block with feasible dual variables in ``linear``, and their probabilities appended to ``f``.

    They come from the model's multipliers where it has them, since slopes would magnify errors by one over the penalty.
    """
    is_true_class = block.y > 0
    w = block.w[:, None]
    p = softmax(_values(block)[:, 0], axis=1)
    if block.linear is not None:
        implied = (
            np.maximum(is_true_class - 2 * np.divide(block.linear, w, out=np.zeros_like(p), where=w > 0), 0) + 1e-12 * p
        )
        p = implied / implied.sum(axis=1, keepdims=True)
    return block.replace(f=np.hstack([_values(block)[:, 0], p]), linear=w * (is_true_class - p) / 2)


def _slack(block: Block) -> State:
    """Return the Fenchel-Young slack at the dual point, with the sums that the intercepts' charge needs."""
    f, p = _values(block).transpose(1, 0, 2)
    return {
        "slack": block.w @ (xlogy(p, p) - p * log_softmax(f, axis=1)).sum(axis=1),
        "slope": block.w @ (p - (block.y > 0)),
        "curvature": block.w @ (p * (1 - p)),
        "weight": block.w.sum(),
    }


class Softmax:
    """Minimises ``-sum(w log softmax(f)[y]) + sum(alpha_c |f_c|^2)``, where the rows have +1 for their class."""

    _context: Context

    def __init__(self, solver: Solver, rows: Rows, settings: Settings, alphas: Array) -> None:
        self._solver = solver
        self._rows = rows
        self._settings = settings
        self._alphas = alphas

    def _scored(self, images: Array, intercepts: Array) -> Rows:
        return self._solver.scored(self._context, self._rows, np.hstack(list(images)), intercepts.ravel(), keep=True)

    def _summed(self, scored: Rows, function: Callable[..., State], *arguments: Array) -> State:
        row_seconds = costs.LOSS_ROW * self._rows.targets
        return sum_blocks(self._context, scored, _in_pieces, function, *arguments, row_seconds=row_seconds)

    def _lengths(self, scored: Rows, products: Array, tether: Array) -> tuple[Array, float, float]:
        """Return the best lengths of the layers, by Newton's method, and the objective before and after.

        ``products`` are the layers' inner products in the penalty.
        """
        plain = np.eye(len(products))[:2].sum(axis=0)

        def measured(lengths: Array) -> State:
            sums = self._summed(scored, _along, lengths)
            away = lengths - plain
            sums["value"] += lengths @ products @ lengths + away @ tether @ away
            return sums | {"gradient": sums["gradient"] + 2 * (products @ lengths + tether @ away)[1:]}

        lengths = np.eye(len(products))[0]
        now = measured(lengths)
        first = now["value"]
        for _ in range(8):
            hessian = now["hessian"] + 2 * (products + tether)[1:, 1:]
            units = 1 / np.sqrt(np.maximum(hessian.diagonal(), 1e-300))
            step = -units * (np.linalg.pinv(hessian * np.outer(units, units), 1e-10) @ (units * now["gradient"]))
            promise = -step @ now["gradient"]
            if promise <= 0.02 * (first - now["value"]):
                break
            for share in 0.3 ** np.arange(8):
                # Below the value's rounding, the quadratic model is the better judge.
                trial = lengths + share * np.append(0, step)
                then = measured(trial)
                if then["value"] < now["value"] or promise < 1e-12 * first:
                    lengths, now = trial, then
                    break
        return lengths, first, now["value"]

    def _tether(self, layers: Array) -> Array:
        """Return a quadratic cost of straying from the plain step.

        Without it, dual coefficients that leave f alone would grow unchecked.
        """
        if not self._rows.labels_only:
            return np.zeros((len(layers),) * 2)
        w = self._rows.block(0).w[:, None]
        multipliers = layers * self._alphas * np.divide(1, np.sqrt(w), out=np.zeros(w.shape), where=w > 0)
        return _TETHER * np.tensordot(multipliers, multipliers, ([1, 2], [1, 2]))

    def _step(self, now: _SoftmaxIterate, scored: Rows, inner: float) -> _SoftmaxIterate:
        """Return the iterate after one step, whose ridge problem is solved to a gap of ``inner``."""
        solver = self._solver
        name = f"step{len(now.history)}"
        problem = RidgeProblem(
            scored.map(_quadratic_model),
            self._alphas[None],
            self._settings.tol,
            start=now.coefficients[0],
            start_intercept=now.intercepts[0],
            gap=inner / len(self._alphas),
        )
        target = solver.solved(self._context, name, problem)
        direction = target.coefficients - now.coefficients[0]
        news = direction, solver.image(direction), target.intercept - now.intercepts[0]
        olds = now.coefficients, now.images, now.intercepts
        layers = [np.insert(old, 1, new, axis=0) for old, new in zip(olds, news, strict=True)]
        products = np.tensordot(layers[0] * self._alphas, layers[1], ([1, 2], [1, 2]))
        lengths, before, after = self._lengths(
            self._scored(*layers[1:]), (products + products.T) / 2, self._tether(layers[0])
        )
        for stack in layers:
            stack[1] = np.tensordot(lengths[1:], stack[1:], 1)
            stack[0] += stack[1]
        idle = 0 if lengths[1:].any() else now.idle + 1
        coefficients, images, intercepts = (stack[: 1 + _REMEMBERED] for stack in layers)
        return _SoftmaxIterate(coefficients, images, intercepts, now.history, after, before - after, idle)

    def _gap(self, now: _SoftmaxIterate, scored: Rows) -> tuple[float, float]:
        """Return the duality gap and the rows' weight.

        What an intercept's slopes miss a sum of zero by is charged to second order.
        """
        solver = self._solver
        coefficients = now.coefficients[0]
        dual = solver.with_multipliers(scored, self._alphas * coefficients).map(_dual_point)
        apart = solver.represent(self._context, dual) / self._alphas - coefficients
        sums = self._summed(dual, _slack)
        gap = sums["slack"] + np.vdot(apart * self._alphas, solver.image(apart))
        if self._settings.fit_intercept:
            gap += np.sum(sums["slope"] ** 2 / np.maximum(2 * sums["curvature"], 1e-12 * sums["weight"]))
        return max(float(gap), 0.0), float(sums["weight"])

    def _start(self, warm: Array | None) -> _SoftmaxIterate:
        if warm is not None:
            image = self._solver.image(warm[:-1])
            return _SoftmaxIterate(warm[None, :-1], image[None], warm[-1:], np.zeros(0))
        zeros = np.zeros((1, self._solver.size, self._rows.targets))
        return _SoftmaxIterate(zeros, zeros, zeros[:, 0], np.zeros(0))

    def run(self, context: Context, warm: Array | None = None) -> Solution:
        """Iterate until the duality gap meets the tolerance. ``warm`` has coefficients and then the intercepts."""
        self._context = context
        tol = self._settings.tol
        loop = CheckpointedLoop(context, "softmax", _SoftmaxIterate)
        with context.progress.stage("Newton steps"):
            now = loop.resume(partial(self._start, warm), lambda state: len(state.history))
            while True:
                scored = self._scored(now.images[:1], now.intercepts[:1])
                steps = len(now.history)
                last = steps >= (self._settings.max_iter or DEFAULT_STEPS) or now.idle >= 3
                gap = math.inf
                if last or (steps and now.decrease <= tol * now.objective):
                    gap, weight = self._gap(now, scored)
                    if last or gap <= tol * now.objective:
                        break
                inner = 0.02 * min(now.decrease, now.objective) * 1e-4**now.idle
                now = self._step(now, scored, inner)
                estimate = (gap if math.isfinite(gap) else now.decrease) / now.objective
                now = now.replace(history=np.append(now.history, estimate))
                loop.record(now, f"step {steps + 1}, relative gap about {estimate:.1e}", inner=f"step{steps}")
        each = partial(np.full, len(self._alphas))
        return Solution(
            coefficients=now.coefficients[0],
            intercept=now.intercepts[0] - now.intercepts[0].mean(),
            residual=each(gap / now.objective),
            gap=each(gap / weight),
            converged=each(gap <= tol * now.objective),
            signal=each(np.nan),
            steps=steps,
            history=np.append(now.history, gap / now.objective),
        )
