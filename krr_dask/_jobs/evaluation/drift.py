"""How far each column's distribution has moved from that of the training rows.

For a number the distance is Kolmogorov and Smirnov's, at the profile's quantiles; for a text it is the total variation.
Either is the most by which the two samples' shares of some set of values differ.
"""

import math

import numpy as np

from krr_dask._formats.facts import Profile
from krr_dask._jobs.evaluation.record import Drift
from krr_dask._tables.coding import Coding
from krr_dask._types import Array

_SAMPLE_ROWS, _SAMPLE_VALUES = 20_000, 2_000_000
#: A column has drifted from this distance, if chance would give that to any column at most this often.
_LEAST_DISTANCE, _FALSE_ALARMS = 0.1, 0.01


def sample_size(features: int) -> int:
    return min(_SAMPLE_ROWS, _SAMPLE_VALUES // features)


def _of_number(profile: Profile, feature: int, values: Array) -> float:
    shares = np.sort(values).searchsorted(profile.quantiles[feature], "right") / len(values)
    return float(np.abs(shares - profile.shares[feature]).max())


def _of_levels(trained: Array, found: Array) -> float:
    """Return the total variation between the levels' shares. What they lack of one is the share of unseen levels."""
    return float(np.abs(trained - found).sum() + abs(trained.sum() - found.sum())) / 2


def drift_by_column(profile: Profile, coding: Coding | None, sample: Array) -> dict[str, Drift]:
    """Compare a sample of features with the profile. A date's cycles are left out, and a flag for gaps counts."""
    groups = coding.groups() if coding else {f"feature {feature}": [feature] for feature in range(sample.shape[1])}
    texts = {column.name for column in coding.texts} if coding else set()
    compared = coding.numeric_width + len(coding.flags) if coding else sample.shape[1]
    unit = math.sqrt(1 / len(sample) + 1 / profile.sample_rows)
    # The Dvoretzky-Kiefer-Wolfowitz bound, for all the features together.
    by_chance = unit * math.sqrt(math.log(2 * (compared + len(texts)) / _FALSE_ALARMS) / 2)
    found = {}
    for name, features in groups.items():
        if name in texts:
            trained = np.array(profile.means, float)[features]
            distance = _of_levels(trained, sample[:, features].mean(axis=0))
            usual = unit * np.sqrt(trained * (1 - trained)).sum() / 2
        else:
            distance = max(
                _of_number(profile, feature, sample[:, feature]) for feature in features if feature < compared
            )
            usual = 0.0
        found[name] = Drift(distance=round(distance, 4), drifted=distance > max(_LEAST_DISTANCE, usual + by_chance))
    return dict(sorted(found.items(), key=lambda item: -item[1].distance))
