"""Conformal margins from a job's test rows (Lei et al., 2018, "Distribution-free predictive inference for regression").

A score is an absolute error, over the row's scale if there is one. The test rows fall into folds that keep clusters
whole. Each fold gets its margin from the others, so the coverage that a job reports is itself held out.
"""

from dataclasses import dataclass

import numpy as np

from krr_dask._data.shuffle import mix
from krr_dask._jobs.report.metrics import Scored, cluster_sums
from krr_dask._model.conformal import conformal_rank
from krr_dask._types import Array

_FOLDS = 10
#: Below this share, rows that repeat no training row are oddities among features that take few values.
_LEAST_NEW_SHARE = 0.01
#: A coverage that is short of its level by this much is within the chance of the calibration itself.
_SLIGHT_SHORTFALL = 0.03


def _folds(cluster: Array) -> Array:
    return (mix(cluster, 7) % np.uint64(_FOLDS)).astype(np.intp)


@dataclass(frozen=True)
class Margins:
    """Half widths for each target, in units of a row's scale."""

    #: From all the rows, for the stored model.
    whole: Array
    #: For each fold's rows, from the other folds.
    by_fold: Array

    @classmethod
    def fixed(cls, margin: Array) -> "Margins":
        """Give every fold a margin that owes nothing to the test rows."""
        return cls(margin, np.tile(margin, (_FOLDS, 1)))

    def half_widths(self, rows: Scored) -> Array:
        assert rows.cluster is not None
        margins = self.by_fold[_folds(rows.cluster)]
        return margins if rows.scale is None else margins * rows.scale


def _design_effect(scores: Array, cluster: Array) -> Array:
    """Return for each target how many rows are worth one independent row (Kish), judged by the scores' ranks."""
    sizes = np.unique(cluster, return_counts=True)[1]
    if len(sizes) in (1, len(scores)):
        return np.full(scores.shape[1], sizes[0])
    from scipy.stats import rankdata

    ranks = rankdata(scores, axis=0) - (len(scores) + 1) / 2
    apart = (ranks**2).sum(axis=0)
    together = (cluster_sums(cluster, ranks) ** 2).sum(axis=0)
    effect = together / np.maximum(apart, 1) * len(sizes) / (len(sizes) - 1)
    return np.clip(effect, 1, sizes @ sizes / len(scores))


def _quantile(scores: Array, level: float, design_effect: Array) -> Array:
    """Return the conformal quantile, which leaves room for one more independent row; or else the largest score."""
    ranks = np.ceil((len(scores) + design_effect) * level - 1e-9).astype(np.intp)
    ranks = np.clip(ranks, 1, len(scores))
    return np.sort(scores, axis=0)[ranks - 1, np.arange(scores.shape[1])]


def _margins(scores: Array, cluster: Array, level: float) -> Margins:
    effect = _design_effect(scores, cluster)
    folds = _folds(cluster)
    whole = _quantile(scores, level, effect)
    others = (scores[folds != fold] for fold in range(_FOLDS))
    return Margins(whole, np.array([_quantile(rest, level, effect) if len(rest) else whole for rest in others]))


def _supports(count: int, level: float) -> bool:
    return conformal_rank(count, level) <= count


def _new_rows(sample: Scored) -> Array | None:
    """Mark the rows that repeat no training row, or return None if they are too rare to stand for anything."""
    assert sample.repeated is not None
    new = ~sample.repeated
    return new if new.mean() >= _LEAST_NEW_SHARE else None


def conformal_margins(scores: Array, sample: Scored, level: float) -> Margins | None:
    """Return margins that hold both for all the rows and for the new ones alone, or None if there are too few rows.

    A model has seen the rows that repeat a training row, so their small errors must not narrow the others' intervals.
    """
    assert sample.cluster is not None
    if not _supports(len(sample), level):
        return None
    margins = _margins(scores, sample.cluster, level)
    new = _new_rows(sample)
    if new is None or new.all():
        return margins
    of_new = _margins(scores[new], sample.cluster[new], level)
    return Margins(np.maximum(margins.whole, of_new.whole), np.maximum(margins.by_fold, of_new.by_fold))


def calibration_warning(sample: Scored, level: float) -> str | None:
    """Return a warning if the test rows cannot vouch for the intervals of new rows."""
    assert sample.cluster is not None
    new = _new_rows(sample)
    if new is None:
        return (
            "Almost every test row repeats a training row, so the intervals hold only for rows that do too. For others "
            "they may be far too narrow: remove the copies, or keep them together with data.split: {group: COLUMN}."
        )
    count = len(np.unique(sample.cluster[new]))
    if _supports(count, level):
        return None
    return (
        f"Once groups and repeats are counted as one, the test rows give the intervals just {count} new "
        f"case{'' if count == 1 else 's'}, so they may cover less than {100 * level:g}% of new rows. Test on more."
    )


def coverage_warning(sample: Scored, level: float) -> str | None:
    """Return a warning if the intervals hold clearly fewer of these rows' targets than they should."""
    if sample.covered is None or sample.cluster is None or len(sample) == 0:
        return None
    covered = sample.covered.mean(axis=1)
    coverage = np.average(covered, weights=sample.w)
    units = cluster_sums(sample.cluster, sample.w)
    standard_error = np.sqrt(level * (1 - level)) * np.linalg.norm(units) / units.sum()
    if level - coverage <= _SLIGHT_SHORTFALL + 3 * standard_error:
        return None
    return (
        f"The {100 * level:g}% intervals hold only {coverage:.0%} of these rows' targets, so they are too narrow for "
        "such rows. These differ from the rows that calibrated them, as they do if they are later, or if the training "
        "rows have near copies. Fit on rows like them, with data.split by time or by group."
    )
