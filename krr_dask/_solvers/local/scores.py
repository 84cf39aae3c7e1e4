"""How the stages of the learned kernel fit each loss.

Ridge is fitted as it is. Two classes get a first stage of logistic regression, and then stages of least squares on
Newton's working response. More classes, and counts, are fitted by least squares on *scores* that stand in for the
targets, so that they share each cell's factor. A ``Link`` then takes the stages' sum to f. Any other loss gets one
stage, whose cells minimise it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.rows import Block
from krr_dask._records import Record, stored
from krr_dask._settings import Settings
from krr_dask._solvers.local.validated import ValidatedLogistic, ValidatedRidge
from krr_dask._types import Array


def has_link(settings: Settings) -> bool:
    traits = settings.loss_traits
    return isinstance(settings.loss, str) and (traits.probabilities or traits.link is not None)


def has_stages(settings: Settings) -> bool:
    """Tell whether the loss is one that validated cells can fit, and so several stages."""
    return settings.is_ridge or has_link(settings)


def starts_by_newton(settings: Settings, outputs: int) -> bool:
    return has_link(settings) and settings.classifies and outputs == 1


@dataclass(frozen=True)
class Scoring(Record):
    """What turns a row's targets into those of the first stage."""

    #: The mean of each target, with a class counted as zero or one.
    target_means: Array = stored("target_means")
    #: The constant model of the scores, to which the stages are added.
    constants: Array = stored("score_constants")

    @classmethod
    def of(cls, sample: Block, settings: Settings) -> "Scoring":
        means = np.average(sample.y > 0 if settings.classifies else sample.y, axis=0, weights=sample.w)
        uncentred = cls(means, np.zeros(len(means)))
        if starts_by_newton(settings, len(means)):
            share = np.clip(means, 1e-7, 1 - 1e-7)
            return cls(means, np.log(share / (1 - share)))
        if not has_stages(settings):
            return uncentred
        return cls(means, np.average(uncentred.scored(sample, settings).y, axis=0, weights=sample.w))

    def scored(self, block: Block, settings: Settings) -> Block:
        y = block.y
        link = settings.loss_traits.link
        if starts_by_newton(settings, y.shape[1]):
            return block
        if has_link(settings):
            y = (y > 0).astype(float) if link is None else link(y, self.target_means)
        return block.replace(y=y - self.constants)

    def cell_solver(self, settings: Settings, is_first: bool, **fields: Any) -> ValidatedRidge:
        """Return the cell solver of the first stage or a later one, for a loss that ``has_stages``."""
        if is_first and starts_by_newton(settings, len(self.constants)):
            return ValidatedLogistic(offset=float(self.constants[0]), **fields)
        return ValidatedRidge(**fields)
