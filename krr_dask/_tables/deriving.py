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
    """Return the levels that get a feature, sorted, and followed by a pool if several are too rare."""
    least = _LEAST_ROWS if learned and len(counts) > _FEW_LEVELS else 1
    common = sorted(
        (level for level, count in counts.items() if count >= least), key=lambda level: (-counts[level], level)
    )
    kept = common[: _LEARNED_LEVELS if learned else MOST_LEVELS]
    # For the learned kernel, a single rare level is kept, since pooling it would save no feature.
    most_unpooled = len(kept) + 1 if learned else len(kept)
    if len(counts) <= most_unpooled:
        return sorted(counts)
    return [*sorted(kept), OTHER_LEVEL]


def with_levels(coding: Coding, counts: Mapping[str, Mapping[str, int]], learned: bool) -> Coding:
    """Return the coding with each text's kept levels. ``counts`` gives the training rows of every level."""
    columns = [replace(column, levels=kept_levels(counts.get(column.name, {}), learned)) for column in coding.columns]
    return replace(coding, columns=columns)


def report_pools(coding: Coding, counts: Mapping[str, Mapping[str, int]]) -> None:
    """Warn of each text whose rarest levels were pooled."""
    for column in coding.columns:
        if column.pooled:
            level_rows = counts[column.name]
            kept = column.levels[:-1]
            rows = sum(level_rows.values()) - sum(level_rows[level] for level in kept)
            note(f"Pooled the {len(level_rows) - len(kept):,} rarest levels of {column.name!r}, in {rows:,} rows.")


def with_derived(coding: Coding, means: Array, has_gaps: Array) -> Coding:
    """Return the coding with flags for gaps and cycles for dates.

    A time of day, in hours, is read as a date but has no cycles.
    """
    dated = np.repeat([column.kind == "date" for column in coding.numeric], [column.width for column in coding.numeric])
    cycles = np.flatnonzero(dated.astype(bool) & ~((means >= 0) & (means <= 24)))
    return replace(coding, flags=np.flatnonzero(has_gaps).tolist(), cycles=cycles.tolist())
