"""The targets that least squares fits in place of another loss's."""

from dataclasses import dataclass

import numpy as np

from krr_dask._data.rows import Block
from krr_dask._records import Record, stored
from krr_dask._settings import Settings
from krr_dask._types import Array


def has_link(settings: Settings) -> bool:
    """Tell whether the loss is fitted by least squares and a ``Link``."""
    return isinstance(settings.loss, str) and (
        settings.loss_traits.probabilities or settings.loss_traits.link is not None
    )


def is_least_squares(settings: Settings) -> bool:
    """Tell whether the stages of the learned kernel are ridge regressions under this loss."""
    return settings.is_ridge or has_link(settings)


@dataclass(frozen=True)
class Scoring(Record):
    """What turns a row's targets into its centred scores."""

    #: The mean of each target, and then that of its score. A class counts as zero or one.
    target_means: Array = stored("target_means")
    score_means: Array = stored("score_means")

    @classmethod
    def of(cls, sample: Block, settings: Settings) -> "Scoring":
        y = (sample.y > 0) if settings.classifies else sample.y
        uncentred = cls(np.average(y, axis=0, weights=sample.w), np.zeros(y.shape[1]))
        if not is_least_squares(settings):
            return uncentred
        return uncentred.replace(score_means=np.average(uncentred.scored(sample, settings).y, axis=0, weights=sample.w))

    def scored(self, block: Block, settings: Settings) -> Block:
        y = block.y
        link = settings.loss_traits.link
        if has_link(settings):
            y = (y > 0).astype(float) if link is None else link(y, self.target_means)
        return block.replace(y=y - self.score_means)
