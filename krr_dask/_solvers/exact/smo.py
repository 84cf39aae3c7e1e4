"""The exact hinge loss, by its dual: minimise ``c'K c / 2 - y'c`` with each ``y c`` in ``[0, w / 2 alpha]``.

Each round takes the rows that most break the conditions for a minimum, solves for those alone by Platt's sequential
minimal optimisation (SMO), and updates ``K c`` with their columns. Most coefficients settle at a bound and are not
touched again, which Newton's method cannot make use of. That method takes over where this one is slow, as at tiny
penalties.
"""

from dataclasses import dataclass

import numpy as np

from krr_dask._data.rows import Block
from krr_dask._operators.base import Operator
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import CheckpointedLoop
from krr_dask._settings import Settings
from krr_dask._solvers.base import Solution
from krr_dask._tiles.compiling import compiled
from krr_dask._types import Array

_SET_ROWS = 1024
#: It gives up once so many passes' worth of columns have not halved the gap.
_PATIENCE = 6


@dataclass(frozen=True)
class _SMOIterate(Record):
    coefficients: Array = stored("coefficients")
    image: Array = stored("image")
    #: The last round's rows, and the relative gap before each round.
    chosen: Array = stored("chosen")
    history: Array = stored("history")


@compiled
def _descend(K: Array, pull: Array, c: Array, low: Array, high: Array, paired: bool, share: float) -> None:
    """Run SMO on ``c`` in place, until the worst violation is ``share`` of the first.

    ``pull`` is ``y - K c``, and is kept so. If ``paired``, as with an intercept, two coefficients change at a time and
    keep their sum; the second is chosen as by Fan, Chen and Lin.
    """
    count, goal = len(c), -1.0
    diagonal = np.diag(K).copy()
    rises, falls = np.where(c < high, 0.0, -np.inf), np.where(c > low, 0.0, np.inf)
    for _ in range(30 * count):
        i, j, top, bottom = 0, 0, -np.inf, np.inf
        for k in range(count):
            if pull[k] + rises[k] > top:
                i, top = k, pull[k] + rises[k]
            if pull[k] + falls[k] < bottom:
                j, bottom = k, pull[k] + falls[k]
        violation = top - bottom if paired else max(top, -bottom)
        goal = share * violation if goal < 0 else goal
        if not violation > max(goal, 1e-15):
            return
        if paired:  # the partner that gains the most
            line, gain, curvature = K[i], 0.0, 1.0
            for k in range(count):
                drop, candidate = (
                    max(top - pull[k] - falls[k], 0.0),
                    max(diagonal[i] + diagonal[k] - 2 * line[k], 1e-300),
                )
                if drop * drop * curvature > gain * candidate:
                    j, gain, curvature = k, drop * drop, candidate
            up = down = min((top - pull[j]) / curvature, high[i] - c[i], c[j] - low[j])
        elif top > -bottom:
            up, down = min(top / max(diagonal[i], 1e-300), high[i] - c[i]), 0.0
        else:
            up, down = 0.0, min(-bottom / max(diagonal[j], 1e-300), c[j] - low[j])
        c[i] = high[i] if up == high[i] - c[i] else c[i] + up
        c[j] = low[j] if down == c[j] - low[j] else c[j] - down
        for k in (i, j):
            rises[k], falls[k] = 0.0 if c[k] < high[k] else -np.inf, 0.0 if c[k] > low[k] else np.inf
        first, second = K[i], K[j]
        for k in range(count):
            pull[k] += down * second[k] - up * first[k]


class _HingeDual:
    def __init__(self, operator: Operator, labels: Block, settings: Settings, alpha: float) -> None:
        self._operator = operator
        self._paired = settings.fit_intercept
        self._alpha = alpha
        self._y = labels.y[:, 0]
        self._w = labels.w
        self._low, self._high = (bound(self._y * self._w / (2 * alpha), 0) for bound in (np.minimum, np.maximum))

    def duality_gap(self, now: _SMOIterate) -> tuple[float, float, float]:
        """Return the best intercept, the duality gap, and the objective."""
        c = now.coefficients
        pull = self._y - now.image
        intercept = 0.0
        if self._paired:  # where the positive rows' weight above equals the negative rows' weight below
            share = self._w[self._y > 0].sum() / self._w.sum()
            intercept = np.mean(
                [
                    np.quantile(pull, np.clip(share + side, 0, 1), weights=self._w, method="inverted_cdf")
                    for side in (-1e-12, 1e-12)
                ],
                dtype=float,
            ).item()
        loss = self._w @ np.maximum(self._y * (pull - intercept), 0)
        return intercept, max(loss - 2 * self._alpha * c @ (pull - intercept), 0), loss + self._alpha * c @ now.image

    def _chosen(self, now: _SMOIterate) -> Array:
        """Return the working set: the worst violators on each side, and the last set's rows that are not at a bound."""
        c = now.coefficients
        pull = self._y - now.image
        last = now.chosen
        stay = last[(c[last] > self._low[last]) & (c[last] < self._high[last])]
        stay = np.random.default_rng(len(now.history)).permutation(stay)[: 3 * _SET_ROWS // 4]
        each = (_SET_ROWS - len(stay)) // 2
        sides = [stay]
        for sign, movable in ((-1, c < self._high), (1, c > self._low)):
            movable[stay] = False
            free = np.flatnonzero(movable)
            sides.append(free[np.argpartition(sign * pull[free], each)[:each]] if len(free) > each else free)
        return np.unique(np.concatenate(sides))

    def round(self, now: _SMOIterate) -> _SMOIterate:
        """Return the iterate after solving for one working set."""
        index = self._chosen(now)
        operator = self._operator
        points = operator.rows.take(index)
        c = now.coefficients.copy()
        matrix = operator.kernel.tile(points, points).matrix()
        working = c[index]
        pull = (self._y - now.image)[index]
        _descend(np.ascontiguousarray(matrix), pull, working, self._low[index], self._high[index], self._paired, 0.1)
        c[index] = working
        change = c - now.coefficients
        moved = np.flatnonzero(change)
        image = now.image + operator.columns_product(moved, change[moved, None])[:, 0]
        return now.replace(coefficients=c, image=image, chosen=index)


def solve(context: Context, operator: Operator, labels: Block, settings: Settings, alpha: float) -> Solution:
    """Return SMO's solution, which falls short of ``tol`` if progress was slow. Its gap is from a fresh product."""
    dual = _HingeDual(operator, labels, settings, alpha)
    zeros = np.zeros(len(labels))
    first = _SMOIterate(zeros, zeros, np.zeros(0, np.intp), np.zeros(0))
    loop = CheckpointedLoop(context, "hinge", _SMOIterate)
    patience = 30 + _PATIENCE * len(labels) // _SET_ROWS
    fresh = False
    with context.progress.stage("dual steps"):
        now = loop.resume(lambda: first, lambda state: len(state.history))
        while True:
            intercept, gap, objective = dual.duality_gap(now)
            history = np.append(now.history, gap / max(objective, 1e-300))
            slow = len(history) > patience and history[-patience:].min() > history[:-patience].min() / 2
            if history[-1] > settings.tol and not slow:
                now = dual.round(now).replace(history=history)
                fresh = False
                loop.record(now, f"round {len(history)}, relative gap {history[-1]:.1e}")
            elif fresh:
                break
            else:
                used = np.flatnonzero(now.coefficients)
                now = now.replace(image=operator.columns_product(used, now.coefficients[used, None])[:, 0])
                fresh = True
    return Solution(
        coefficients=now.coefficients[:, None],
        intercept=np.array([intercept]),
        residual=history[-1:],
        gap=np.array([gap / labels.w.sum()]),
        converged=history[-1:] <= settings.tol,
        signal=np.full(1, np.nan),
        steps=max(len(now.history), 1),
        history=history,
    )
