"""Folds as changes of weight: a held-out row has weight zero, so its target never reaches a fit."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Literal

import numpy as np

from krr_dask._data.rows import Block, Rows, Step
from krr_dask._data.shuffle import drawn, mix, permuted
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._types import Array
from krr_dask.errors import InputError

HOLD_OUT = 0.2
#: Folds of groups or of times are cut by the keys of at most this many rows.
_KEY_ROWS = 100_000


@dataclass(frozen=True)
class Folds:
    train: list[Step]
    test: list[Step]
    #: If each fold trains on all that it does not test: the test parts, then any rows that are never held out.
    parts: list[Step] | None
    description: str
    identity: str = ""


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How rows will be held out, as far as is known before they are read."""

    #: Is given a way to sample the rows, if it needs their keys.
    make: Callable[[Callable[[], Block]], Folds]
    count: int
    #: About the share of the rows that a fold trains on, and whether the folds will have ``parts``.
    share: float
    divided: bool
    #: Tells these folds from others in a checkpoint's name. None lets a solver that can leave one out instead.
    identity: str | None
    #: What decides a row's fold: chance, its group or its time, or else the caller's own splitter.
    split: Literal["random", "group", "time", "splitter"]
    seed: int
    #: Gives each row its group as its key, if the rows have groups but no keys.
    grouping: Step | None = None

    @property
    def grouped(self) -> bool:
        return self.split == "group" or self.grouping is not None

    def with_hold_out(self, share: float, rows: int) -> "Scheme":
        """Return the scheme that holds out this share of so many rows, and splits them as this one does."""

        def make(sample: Callable[[], Block]) -> Folds:
            if self.split == "random":
                return random_hold_out(share, rows, self.seed)
            keys = sample().key
            assert keys is not None
            return (
                by_key(share, keys, self.seed, in_time=True)
                if self.split == "time"
                else by_unit(share, keys, self.seed)
            )

        return replace(self, make=make, count=1, share=1 - share)

    def folds(self, context: Context, rows: Rows) -> Folds:
        """Return the folds of these rows."""
        return self.make(lambda: sample(context, rows.map(_keys_only), _KEY_ROWS, 0))


def _keys_only(block: Block) -> Block:
    return block.without_features().replace(y=block.y[:, :0])


def with_groups(block: Block, codes: Array) -> Block:
    """Return the block with its part of all the rows' group codes as its keys."""
    return block.replace(key=codes[block.start : block.start + len(block)])


def thinned(block: Block, share: float, seed: int = 11) -> Block:
    """Return the block with weight left on about this share of the rows, which their positions decide."""
    return block.replace(w=block.w * drawn(block.index, share, seed))


def training_share(cv: Any, count: int) -> float:
    """Return about the share of the rows that each of ``count`` folds trains on."""
    return 1 - (1 / count if count > 1 else cv if isinstance(cv, float) else HOLD_OUT)


def _weighted(block: Block, factor: Callable[[Block], Array]) -> Block:
    factors = factor(block)
    return block.replace(w=block.w * factors, y=np.where(factors[:, None] > 0, block.y, 0.0))


def _among(block: Block, label: Callable[[Block], Array], wanted: tuple[int, ...]) -> Array:
    return np.isin(label(block), wanted)


def _labelled(label: Callable[[Block], Array], wanted: Any) -> Step:
    return partial(_weighted, factor=partial(_among, label=label, wanted=tuple(wanted)))


def _by_position(block: Block, bounds: Array, seed: int | None) -> Array:
    position = block.index if seed is None else permuted(block.index, int(bounds[-1]), seed)
    return np.searchsorted(bounds, position, side="right")


def _by_key(block: Block, bounds: Array, seed: int | None) -> Array:
    assert block.key is not None
    return np.searchsorted(bounds, _shuffled(block.key, seed), side="left")


def _shuffled(keys: Array, seed: int | None) -> Array:
    return keys if seed is None else mix(np.ascontiguousarray(keys).view(np.uint64), seed) >> np.uint64(12)


def _partition(label: Callable[[Block], Array], folds: int, labels: int, description: str) -> Folds:
    train = [_labelled(label, set(range(labels)) - {fold}) for fold in range(folds)]
    parts = [_labelled(label, [number]) for number in range(labels)]
    return Folds(train, parts[:folds], parts, description)


def by_position(cv: Any, rows: int, seed: int, shuffle: bool) -> Folds:
    """Return K folds, consecutive as scikit-learn's unless ``shuffle``; or one random hold-out."""
    if rows < max(cv or 0, 2):
        raise InputError(
            f"Cannot hold rows out with cv={cv}: there are n_samples={rows}. Use fewer folds or more rows."
        )
    if isinstance(cv, Integral):
        bounds = np.cumsum(rows // int(cv) + (np.arange(int(cv)) < rows % int(cv)))
        return _partition(
            partial(_by_position, bounds=bounds, seed=seed if shuffle else None), int(cv), int(cv), f"{cv} folds"
        )
    held = int(np.clip(round((cv or HOLD_OUT) * rows), 1, rows - 1))
    return _partition(
        partial(_by_position, bounds=np.array([held, rows]), seed=seed), 1, 2, f"a hold-out of {held:,} rows"
    )


def _by_chance(block: Block, share: float, seed: int) -> Array:
    return (mix(block.index, seed) >= share * 2.0**64).astype(np.intp)


def random_hold_out(share: float, rows: int, seed: int) -> Folds:
    """Return one hold-out of this share. Of many rows it takes about so many, by a hash that is quick to compute."""
    if rows <= _KEY_ROWS:
        return by_position(share, rows, seed, shuffle=True)
    # Other draws hash the positions with small seeds, and must not choose the same rows.
    label = partial(_by_chance, share=share, seed=seed + (1 << 32))
    return _partition(label, 1, 2, f"a hold-out of about {share * rows:,.0f} rows")


def by_key(cv: float | None, keys: Array, seed: int, in_time: bool) -> Folds:
    """Return folds that keep groups whole, or that always test on later rows. ``keys`` is a sample of the keys."""
    folds = int(cv) if isinstance(cv, Integral) else 1
    share = cv or HOLD_OUT
    parts = folds + 1 if in_time else folds  # the earliest period is never held out
    cuts = np.arange(1, parts) / parts if folds > 1 else [1 - share if in_time else share]
    shuffle = None if in_time else seed
    values = _shuffled(keys, shuffle)
    bounds = np.quantile(values, cuts, method="lower")
    label = partial(_by_key, bounds=bounds, seed=shuffle)
    if len(np.unique(np.append(bounds, values.max()))) <= len(bounds):
        raise InputError(
            f"There are too few distinct {'times' if in_time else 'groups'} to tune with cv={cv}. Use fewer folds."
        )
    if not in_time:
        return _partition(
            label, folds, len(bounds) + 1, f"{folds} folds of whole groups" if folds > 1 else "held-out groups"
        )
    train = [_labelled(label, range(fold + 1)) for fold in range(folds)]
    return Folds(train, [_labelled(label, [fold + 1]) for fold in range(folds)], None, f"{folds} later period(s)")


def by_unit(cv: Any, keys: Array, seed: int) -> Folds:
    """Return ``cv`` folds, or one hold-out of that share, that keep the rows of each key together.

    ``keys`` is a sample of the rows' keys. The folds are fewer than asked if the keys are.
    """
    ranks, counts = np.unique(_shuffled(keys, seed), return_counts=True)
    if len(ranks) < 2:
        raise InputError("All the rows are in one group, so none can be held out. Give finer groups, or none.")
    shares = np.arange(1, int(cv)) / int(cv) if isinstance(cv, Integral) else np.array([cv])
    shares_below = np.cumsum(counts)[:-1] / counts.sum()
    bounds = np.unique([ranks[np.abs(shares_below - share).argmin()] for share in shares])
    label, parts = partial(_by_key, bounds=bounds, seed=seed), len(bounds) + 1
    if isinstance(cv, Integral):
        return _partition(label, parts, parts, f"{parts} folds")
    return _partition(label, 1, parts, f"a hold-out of {cv:.0%} of the rows")


def _in_all(block: Block, steps: list[Step]) -> Array:
    return np.all([step(block).w > 0 for step in steps], axis=0)


def _in_any(block: Block, steps: list[Step]) -> Array:
    return np.any([step(block).w > 0 for step in steps], axis=0)


def merged(folds: Folds, size: int) -> Folds:
    """Return folds that each hold out the rows of ``size`` given ones, and train on the rows that those share."""
    runs = [slice(first, first + size) for first in range(0, len(folds.train), size)]
    train: list[Step] = [partial(_weighted, factor=partial(_in_all, steps=folds.train[run])) for run in runs]
    test: list[Step] = [partial(_weighted, factor=partial(_in_any, steps=folds.test[run])) for run in runs]
    return Folds(train, test, None, f"{folds.description}, merged into {len(runs)}")


def _counted(block: Block, counts: Array) -> Array:
    return counts[block.start : block.start + len(block)]


def from_splitter(cv: Any, rows: int, y: Any, groups: Any) -> Folds:
    """Return the folds of a splitter, or of pairs of index arrays. They keep a byte for each row on the driver."""
    splits = cv.split(np.empty((rows, 0)), y, groups) if hasattr(cv, "split") else cv
    pairs, hasher = [], hashlib.sha256()
    for pair in splits:
        counts = [np.bincount(np.arange(rows)[np.asarray(index)], minlength=rows) for index in pair]
        pairs.append([count.astype(np.min_scalar_type(count.max())) for count in counts])
        hasher.update(np.concatenate(pairs[-1]).data)
    if not pairs:
        raise InputError("cv gave no folds. If it is a generator it has been used up; pass a list or a splitter.")

    def step(counts: Array) -> Step:
        return partial(_weighted, factor=partial(_counted, counts=counts))

    train, test = ([step(pair[side]) for pair in pairs] for side in (0, 1))
    tested = np.sum([pair[1] for pair in pairs], axis=0)
    divides = len(pairs) <= 20 and tested.max() <= 1 and all(np.all(a + b == 1) for a, b in pairs)
    never_tested = [] if tested.all() else [step(tested == 0)]
    parts = test + never_tested if divides else None
    return Folds(train, test, parts, f"{len(pairs)} folds", hasher.hexdigest())
