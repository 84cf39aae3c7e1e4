"""A local model as a basis: its functions are its stages, and a model's coefficients are their weights."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from krr_dask._data.rows import Rows, dense
from krr_dask._model.basis import Basis, DualForm
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._solvers.local.additive import AdditivePart
from krr_dask._solvers.local.few_rows import for_few_rows
from krr_dask._solvers.local.link import Link
from krr_dask._solvers.local.partition import Cells, Partition, Regions
from krr_dask._solvers.local.records import Layout
from krr_dask._solvers.local.scores import Scoring
from krr_dask._solvers.local.sizes import prediction_seconds
from krr_dask._solvers.local.stage import Stage
from krr_dask._solvers.local.table import CellTable
from krr_dask._solvers.method import StoredBasis
from krr_dask._specs import build, describe
from krr_dask._types import Array, Matrix, State

#: The most stages of a model, with its global part.
MOST_STAGES = 8
#: A fresh model is held in memory if it takes at most this share of the budget, and on a cluster at most these bytes.
HELD_SHARE, _MOST_SENT_BYTES = 0.25, 256e6
#: A gradient is a central difference over this share of each feature's spread.
_STEP = 1e-6
_TASK_ROWS, _DIFFERENCED_VALUES = 1 << 17, 1 << 21

Predict = Callable[[Array], Array]
#: A stage or an additive part: its weight for each output, and its predictions.
Term = tuple[Array, Predict]


@dataclass(frozen=True)
class _StageArrays(Record):
    """What a stage stores beside its partition and its table."""

    sizes: Array = stored("cell_rows")
    intercepts: Array = stored("cell_intercepts")
    alphas: Array = stored("alpha")
    #: The noise and the cell size.
    numbers: Array = stored("numbers")
    #: The JSON of a kernel that is not the model's, in bytes.
    kernel: Array | None = stored("kernel", None)


def _prefix(number: int) -> str:
    return f"stage{number}_"


TABLES = tuple(f"{_prefix(number)}rows" for number in range(MOST_STAGES))
_STAGE_KEYS = _StageArrays.stored_keys() | Regions.stored_keys() | Cells.stored_keys()
KEYS = Link.stored_keys().union(
    Scoring.stored_keys(),
    AdditivePart.stored_keys(),
    (_prefix(number) + key for number in range(MOST_STAGES) for key in _STAGE_KEYS),
)


def _stage_state(stage: Stage) -> State:
    kernel = None
    if stage.definition is not None:
        kernel = np.frombuffer(json.dumps(describe(stage.definition)).encode(), np.uint8)
    numbers = np.array([stage.noise, stage.cell_size])
    arrays = _StageArrays(stage.table.sizes, stage.intercepts, stage.alphas, numbers, kernel)
    return arrays.to_state() | stage.partition.regions.to_state() | stage.partition.cells.to_state()


def _stage_from(state: State, rows: Rows, source: StoredBasis) -> Stage:
    arrays = _StageArrays.from_state(state)
    definition = None if arrays.kernel is None else build(json.loads(arrays.kernel.tobytes()), trust=False)
    settings = source.settings if definition is None else source.settings.replace(kernel=definition)
    return Stage(
        kernel=settings.bound_kernel(replace(source.space, sparse_width=None)),
        definition=definition,
        layout=Layout(source.space.features, len(arrays.alphas)),
        partition=Partition(Regions.from_state(state), Cells.from_state(state)),
        table=CellTable.over(rows, arrays.sizes),
        intercepts=arrays.intercepts,
        alphas=arrays.alphas,
        noise=float(arrays.numbers[0]),
        cell_size=int(arrays.numbers[1]),
    )


@dataclass(frozen=True)
class StagedBasis(Basis):
    first_format = 3
    reads_tables_in_part = True

    stages: tuple[Stage, ...]
    #: With the learned kernel: what made the first stage's targets, and any link from the stages' sum to f.
    scoring: Scoring | None = None
    link: Link | None = None
    #: What was fitted beside the first stage of cells, if it helped.
    additive: AdditivePart | None = None

    @classmethod
    def loaded(cls, source: StoredBasis) -> "StagedBasis":
        stages = []
        for number, name in enumerate(TABLES[: len(source.tables)]):
            prefix = _prefix(number)
            state = {key.removeprefix(prefix): array for key, array in source.arrays.items() if key.startswith(prefix)}
            stages.append(_stage_from(state, source.tables[name], source))
        return cls(
            tuple(stages), Scoring.if_in(source.arrays), Link.if_in(source.arrays), AdditivePart.if_in(source.arrays)
        )

    def arrays(self) -> dict[str, Array]:
        arrays: State = {}
        for number, stage in enumerate(self.stages):
            arrays |= {_prefix(number) + key: array for key, array in _stage_state(stage).items()}
        for record in filter(None, (self.scoring, self.link, self.additive)):
            arrays |= record.to_state()
        return arrays

    def tables(self) -> dict[str, Rows]:
        return {name: stage.table.as_rows() for name, stage in zip(TABLES, self.stages, strict=False)}

    def lasting(self, context: Context) -> "StagedBasis":
        """Return the basis with its records where they outlive the fit: in memory if they fit, or else in files."""
        room = HELD_SHARE * context.budget.driver
        if context.budget.workers:
            room = min(room, _MOST_SENT_BYTES, HELD_SHARE * context.budget.worker)
        stages = []
        for stage in self.stages:
            table = stage.table
            if table.nbytes <= room:
                room -= table.nbytes
                table = table.held()
            elif not context.keeps_scratch:
                table = table.outliving(context.scratch)
            stages.append(replace(stage, table=table))
        return replace(self, stages=tuple(stages))

    @property
    def first_of_cells(self) -> Stage:
        """The first stage after any global part. It has the model's own kernel."""
        return next(stage for stage in self.stages if not stage.is_global)

    @property
    def stage_count(self) -> int:
        return len(self.stages) + (0 if self.additive is None else 1)

    def dual_form(self) -> DualForm:
        stage = self.first_of_cells
        return DualForm(
            stage.table.as_rows(),
            stage.layout.X,
            stage.layout.after_targets(0, stage.layout.targets),
            stage.table.in_memory,
        )

    def summed(self, X: Array, terms: list[Term]) -> Array:
        """Return the weighted sum of the terms, through any link. It is traceable, if they are."""
        first, *others = (weights * predict(X) for weights, predict in terms)
        scores = sum(others, first)
        if self.link is None or self.scoring is None:
            return scores
        return self.link(scores + self.scoring.constants)

    def terms(self, coefficients: Array, form: Callable[[Stage], Predict], additive: Predict | None) -> list[Term]:
        """Return each stage that counts with its weights, in this form; and then any additive part."""
        pairs = zip(coefficients, self.stages, strict=True)
        terms = [(weights, form(stage)) for weights, stage in pairs if weights.any() or stage is self.stages[0]]
        return terms if additive is None else [*terms, (np.ones(1), additive)]

    def product(self, X: Matrix, coefficients: Array) -> Array:
        return self.summed(dense(X), self.terms(coefficients, lambda stage: stage.predict, self.additive))

    def for_few_rows(self, coefficients: Array) -> Callable[[Matrix], Array]:
        terms = self.terms(coefficients, for_few_rows, self.additive and self.additive.by_ramps)
        return lambda X: self.summed(dense(X), terms)

    @cached_property
    def _steps(self) -> Array:
        """The step in each feature, from the rows of a few cells."""
        stage = self.first_of_cells
        numbers = np.unique(np.linspace(0, len(stage.partition) - 1, 9).astype(int))
        cells = [records[:, stage.layout.X] for records in stage.table.cells(numbers)]
        spreads = np.median([np.ptp(rows, axis=0) for rows in cells], axis=0)
        return _STEP * np.where(spreads > 0, spreads, np.ptp(np.vstack(cells), axis=0))

    def gradient(self, X: Array, coefficients: Array) -> Array:
        """Return central differences, since the blend of the cells moves with the row too."""
        features = X.shape[1]
        steps = np.where(self._steps > 0, self._steps, _STEP)
        out = np.empty((len(X), coefficients.shape[1], features))
        count = max(1, _DIFFERENCED_VALUES // (2 * features * max(features, coefficients.shape[1])))
        for start in range(0, len(X), count):
            rows = X[start : start + count, None]
            shifts = np.maximum(steps, 64 * np.spacing(np.abs(rows))) * np.eye(features)
            moved = np.stack([rows + shifts, rows - shifts])
            above, below = self.product(moved.reshape(-1, features), coefficients).reshape(*moved.shape[:3], -1)
            lengths = np.einsum("ijj->ij", moved[0] - moved[1])
            out[start : start + count] = ((above - below) / lengths[:, :, None]).swapaxes(1, 2)
        return out

    def rough_gradient(self, X: Array, coefficients: Array) -> Array:
        """Return the slopes of the stages' cells, with their blend held fixed and with no link."""
        pairs = zip(self.stages, coefficients, strict=True)
        return np.sum([weights[:, None] * stage.slopes(X) for stage, weights in pairs], axis=0)

    def seconds(self, rows: float, coefficients: Array) -> float:
        return sum(
            prediction_seconds(
                len(stage.partition),
                float(stage.table.sizes.mean()),
                stage.kernel.traits.entry_seconds,
                stage.layout.features,
                rows,
            )
            for stage, weights in zip(self.stages, coefficients, strict=True)
            if weights.any()
        )

    @property
    def gradient_cost(self) -> float:
        return 2.0 * self.stages[0].layout.features

    @property
    def least_task_rows(self) -> int:
        # Each cell that is visited costs as much as dozens of rows.
        return min(_TASK_ROWS, 16 * max(len(stage.partition) for stage in self.stages))

    def working_bytes(self, columns: int) -> float:
        return 20e6
