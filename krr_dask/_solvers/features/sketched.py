"""CG on the features' normal equations, preconditioned by a sparse sketch of all the rows.

The sketch adds each row, with a random sign, to two of a few times m buckets. Unlike a sample, it misses no rare row.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, Rows
from krr_dask._data.shuffle import mix
from krr_dask._linalg.factor import EPSILON, ShiftedInverse, add_gram, mirror_upper
from krr_dask._linalg.threads import blas_threads
from krr_dask._model.basis import Basis
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import reduce_blocks
from krr_dask._runtime.stages import CheckpointedLoop
from krr_dask._solvers.base import RidgeProblem
from krr_dask._solvers.features.iterative import ColdSolver, Inverse, NormalEquations
from krr_dask._tiles import loops
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Precision, State

_COPIES = 2


@dataclass(frozen=True)
class _Rounds(Record):
    """The Gram matrix of the rounds of the sketch that are done."""

    gram: Array = stored("gram")
    done: int = stored("done")
    rounds: int = stored("rounds")


def _sketch(
    blocks: Iterable[Block], basis: Basis, shape: tuple[int, int], round_: int, rounds: int, precision: Precision
) -> State:
    """Return the sketch of this round's share of the rows' features, and that of a column of ones."""
    sketch = np.zeros(shape, precision)
    ones = np.zeros(shape[0])
    for block in blocks:
        index = block.index
        chosen = (block.w > 0) & (mix(index, 0) % np.uint64(rounds) == round_)
        if not chosen.any():
            continue
        hashes = np.column_stack([mix(index[chosen], 1 + copy) for copy in range(_COPIES)])
        buckets = ((hashes >> np.uint64(1)) % np.uint64(shape[0])).astype(np.intp)
        factors = np.where(hashes & np.uint64(1), 1.0, -1.0) * np.sqrt(block.w[chosen, None] / _COPIES)
        ones += np.bincount(buckets.ravel(), factors.ravel(), shape[0])
        for rows, piece in basis.tile(block.X if chosen.all() else block.X[chosen], precision).pieces():
            loops.add_rows(piece, buckets[rows], factors[rows].astype(piece.dtype), sketch)
    return {"sketch": sketch, "ones": ones}


class SketchedSolver(ColdSolver):
    """The cg route's solver."""

    def _sketched_gram(self, context: Context, rows: Rows, raw_mean: Array, precision: Precision) -> Array:
        """Return the Gram matrix of the sketch of the centred, whitened features."""
        plan = self.passes
        loop = CheckpointedLoop(context, "sketch-gram", _Rounds)
        state = loop.saved()
        if state is None or (state.rounds != plan.sketch_rounds and state.done < state.rounds):
            state = _Rounds(np.zeros((self.size, self.size)), 0, plan.sketch_rounds)
        gram, rounds = state.gram, state.rounds
        for round_ in range(state.done, rounds):
            name = f"sketch{round_}of{rounds}"
            total = reduce_blocks(
                context,
                rows,
                _sketch,
                *(self.features.basis, (plan.sketch_rows, self.size), round_, rounds, precision),
                row_seconds=(self._row_seconds + costs.MOVED_ENTRY * self.size) / rounds / 2,
                checkpoint=name,
                window=plan.window,
            )
            if context.journal.lasting and round_:
                gram = gram.copy()  # the last one may be waiting to be written
            with blas_threads(context.budget.threads):
                for part in spans(plan.sketch_rows, 2048):
                    piece = total["sketch"][part] - np.outer(
                        total["ones"][part].astype(precision), raw_mean.astype(precision)
                    )
                    add_gram(gram, self.features.whitening.rows(piece))
            del total
            loop.record(_Rounds(gram, round_ + 1, rounds), inner=name)
        mirror_upper(gram)
        return gram

    def _preconditioner(
        self, context: Context, problem: RidgeProblem, system: NormalEquations, precision: Precision
    ) -> Inverse:
        gram = self._gram = self._sketched_gram(context, problem.rows, system.raw_mean, precision)
        return ShiftedInverse(gram, system.shifts + EPSILON * np.trace(gram), context.budget.threads)

    def _finish(self, problem: RidgeProblem, system: NormalEquations) -> None:
        assert self._gram is not None
        self._totals = system.weight * np.append(1, system.mean)
        if problem.gap is not None:
            self._gram = None
        elif system.mean.any():
            # A new matrix, since the old one may be waiting in a checkpoint.
            uncentred = np.outer(system.weight * system.mean, system.mean)
            uncentred += self._gram
            self._gram = uncentred
