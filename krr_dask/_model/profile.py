"""Summing up training rows in a profile, by which later rows are judged."""

import numpy as np

from krr_dask._formats.facts import Profile
from krr_dask._types import Array

#: Wider rows get no profile.
MOST_FEATURES = 2000
_SAMPLE_ROWS, _SAMPLE_VALUES = 4000, 400_000
_LEVELS = np.arange(1, 20) / 20


def sample_size(features: int) -> int:
    """Return the rows from which a profile is made."""
    return min(_SAMPLE_ROWS, _SAMPLE_VALUES // max(features, 1))


def profile_of(sample: Array, lows: Array, highs: Array) -> Profile:
    """Return the profile of rows that have this sample and these extremes."""
    count = len(sample)
    ordered = np.sort(sample.T)
    quantiles = [sorted(set(values)) for values in ordered[:, (_LEVELS * count).astype(int)].tolist()]
    shares = [values.searchsorted(at, "right") / count for values, at in zip(ordered, quantiles, strict=True)]
    with np.errstate(over="ignore", invalid="ignore"):
        means, deviations = ordered.mean(axis=1), ordered.std(axis=1)
    return Profile(
        lows=lows.tolist(),
        highs=highs.tolist(),
        sample_rows=count,
        means=means.tolist(),
        deviations=deviations.tolist(),
        quantiles=quantiles,
        shares=[values.round(5).tolist() for values in shares],
    )


def widened(profile: Profile, other: Profile) -> Profile:
    """Return the profile with ranges that also hold the other's."""
    lows = np.minimum(profile.lows, other.lows)
    highs = np.maximum(profile.highs, other.highs)
    return profile.model_copy(update={"lows": lows.tolist(), "highs": highs.tolist()})


def share_of_zeros(profile: Profile, feature: int) -> float:
    """Return the share of zeros in a feature of zeros and ones. Under a twentieth counts as none."""
    return profile.shares[feature][0] if profile.quantiles[feature][0] == 0 else 0.0
