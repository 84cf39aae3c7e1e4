"""From what the training rows hold to their coding. Jobs and data frames both come this way."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from krr_dask._tables.cells import note
from krr_dask._tables.coding import MOST_LEVELS, OTHER_LEVEL, Coding
from krr_dask._types import Array

#: The learned kernel has a scale for each level. Among more than a few levels, one needs some rows to earn it.
_LEARNED_LEVELS, _FEW_LEVELS, _LEAST_ROWS = 100, 12, 5


def kept_levels(counts: Mapping[str, int], learned: bool) -> list[str]:
    """Sorted, and followed by a pool if several are too rare."""
    least = _LEAST_ROWS if learned and len(counts) > _FEW_LEVELS else 1
    common = sorted((level for level, count in counts.items() if count >= least), key=lambda own: (-counts[own], own))
    kept = common[: _LEARNED_LEVELS if learned else MOST_LEVELS]
    return sorted(counts) if len(counts) <= len(kept) + learned else [*sorted(kept), OTHER_LEVEL]


def with_levels(coding: Coding, counts: Mapping[str, Mapping[str, int]], learned: bool) -> Coding:
    """``counts`` are the training rows of each text's levels."""
    columns = [replace(own, levels=kept_levels(counts.get(own.name, {}), learned)) for own in coding.columns]
    return replace(coding, columns=columns)


def report_pools(coding: Coding, counts: Mapping[str, Mapping[str, int]]) -> None:
    for column in (own for own in coding.columns if own.pooled):
        own = counts[column.name]
        rows = sum(own.values()) - sum(own[level] for level in column.levels[:-1])
        note(f"Pooled the {len(own) + 1 - len(column.levels):,} rarest levels of {column.name!r}, in {rows:,} rows.")


def with_derived(coding: Coding, means: Array, has_gaps: Array) -> Coding:
    """With flags for gaps, and cycles for dates. A time of day, in hours, is read as a date but has no more to give."""
    dated = np.repeat([own.kind == "date" for own in coding.numeric], [own.width for own in coding.numeric])
    cycles = np.flatnonzero(dated.astype(bool) & ~((means >= 0) & (means <= 24)))
    return replace(coding, flags=np.flatnonzero(has_gaps).tolist(), cycles=cycles.tolist())
