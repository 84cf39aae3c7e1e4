"""One pass over parsed blocks: each block's training rows, the levels on each side, and the training means."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from krr_dask._jobs.ingest.split import Split
from krr_dask._jobs.ingest.staging import Ingested
from krr_dask._runtime.context import Context
from krr_dask._types import Array, Matrix, State


@dataclass(frozen=True)
class Tally:
    #: The training rows of each block so far.
    sizes: Array
    #: The number of rows by side (training, then test), text column and level.
    levels: Array
    #: The sum and the number of each numeric feature's training values.
    sums: Array | float = 0.0
    present: Array | int = 0

    @classmethod
    def from_state(cls, state: State) -> "Tally":
        return cls(state["sizes"], state["levels"], state["sums"], state["present"])

    def to_state(self) -> State:
        return {"sizes": self.sizes, "levels": self.levels, "sums": self.sums, "present": self.present}

    @property
    def means(self) -> list[float]:
        return (self.sums / np.maximum(self.present, 1)).tolist()

    def with_block(self, test: Array, codes: Array, numbers: Matrix | None) -> "Tally":
        most = self.levels.shape[2]
        seen = [[np.bincount(code[test == side], minlength=most) for code in codes.T] for side in (False, True)]
        sums, present = (0.0, 0) if numbers is None else _sums(numbers[~test])
        levels = self.levels + np.reshape(seen, self.levels.shape)
        return Tally(np.append(self.sizes, np.sum(~test)), levels, self.sums + sums, self.present + present)


def _sums(numbers: Matrix) -> tuple[Array, Array]:
    """The sum and the number of the values in each column that are not missing."""
    rows, width = numbers.shape
    if sparse.issparse(numbers):
        absent = np.bincount(numbers.indices[np.isnan(numbers.data)], minlength=width)
        return np.bincount(numbers.indices, np.nan_to_num(numbers.data), width), rows - absent
    return np.nansum(numbers, axis=0), rows - np.isnan(numbers).sum(axis=0)


def tally_of(context: Context, data: Ingested, split: Split, with_means: bool) -> Tally:
    name = f"{data.folder.name}-tally-{split.kind}-{split.seed}-{split.threshold}"
    texts, classifies, firsts = data.layout.texts, data.layout.classifies, np.cumsum([0, *data.sizes])
    if saved := context.load(name):
        tally = Tally.from_state(saved)
    else:
        most = max((len(data.levels[text]) for text in texts), default=0)
        tally = Tally(np.zeros(0, np.int64), np.zeros((2, len(texts), most), np.int64))
    for number in range(len(tally.sizes), len(data.sizes)):
        part = data.file(number).read_arrays(["key", "codes", *["y"] * classifies, *["numbers"] * with_means])
        codes = np.hstack([part["codes"], part["y"].astype(np.int32)]) if classifies else part["codes"]
        tally = tally.with_block(split.is_test(int(firsts[number]), part["key"]), codes, part.get("numbers"))
        context.record(name, tally.to_state())
    return tally
