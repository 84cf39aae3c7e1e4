"""Values that lie beyond the training rows' range, where a prediction is a guess."""

import warnings
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from krr_dask._data.rows import dense
from krr_dask._formats.facts import Profile
from krr_dask._model.model import Model
from krr_dask._types import Array, Matrix
from krr_dask.errors import DataWarning

if TYPE_CHECKING:
    from krr_dask._tables.coding import Coding

#: Rows like the training rows also pass their extremes now and then. So a value is *beyond* the range only past a
#: margin. That is this share of the range, or this many rows' share of it if that is more; or this many times the
#: length of the outer twentieth of the values, if they have a long tail.
_RANGE_SHARE, _ROWS, _TAIL_LENGTHS = 0.1, 10, 2
#: The key that counts all such rows. Followed by a feature's position, it counts those of that feature.
BEYOND = "beyond the range"
_MOST_NAMED = 3


@dataclass(frozen=True)
class Ranges:
    """The training range of each numeric feature, with a margin on either side."""

    features: Array
    names: list[str]
    lows: Array
    highs: Array
    low_margins: Array
    high_margins: Array
    #: The features that are dates.
    dates: frozenset[int]

    @classmethod
    def of(cls, model: Model, profile: Profile, coding: "Coding | None") -> "Ranges":
        """Return the ranges of the columns' own numbers, and not of what is derived from them."""
        first = 1 if model.settings.coordinates else 0  # a longitude goes round
        features = np.arange(first, coding.numeric_width if coding else model.features)
        names = coding.feature_names() if coding else None
        lows, highs = np.array([profile.lows, profile.highs])[:, features]
        inner = np.array([(values[0], values[-1]) for values in profile.quantiles])[features]
        least = (highs - lows) * max(_RANGE_SHARE, _ROWS / profile.sample_rows)
        least = np.maximum(least, 1e-6 * np.maximum(np.abs(lows), np.abs(highs)) * (lows == highs))  # for float32
        return cls(
            features,
            [repr(names[feature]) if names else f"feature {feature}" for feature in features],
            lows,
            highs,
            np.maximum(least, _TAIL_LENGTHS * (inner[:, 0] - lows)),
            np.maximum(least, _TAIL_LENGTHS * (highs - inner[:, 1])),
            frozenset(coding.cycles if coding else ()),
        )

    def excess(self, X: Matrix) -> Array:
        """Return how far each row passes a range at most, as a share of the margin, from zero to one."""
        values = dense(X[:, self.features])
        gaps = np.maximum(np.maximum(self.lows - values, values - self.highs), 0)
        margins = np.where(values < self.lows, self.low_margins, self.high_margins)
        shares = np.divide(gaps, margins, out=np.sign(gaps), where=gaps < margins)
        return shares.max(axis=1, initial=0)

    def counted(self, X: Matrix) -> Counter[str]:
        """Count the rows that lie beyond any range, and beyond each."""
        values = dense(X[:, self.features])
        is_beyond = (values < self.lows - self.low_margins) | (values > self.highs + self.high_margins)
        counts = Counter[str]()
        if is_beyond.any():
            counts[BEYOND] = int(is_beyond.any(axis=1).sum())
            for position in np.flatnonzero(is_beyond.any(axis=0)):
                counts[f"{BEYOND} {position}"] = int(is_beyond[:, position].sum())
        return counts

    def _range_text(self, position: int) -> str:
        ends = self.lows[position], self.highs[position]
        if self.features[position] in self.dates:
            return " to ".join(str(np.datetime64(int(np.floor(day)), "D")) for day in ends)
        return " to ".join(f"{end:.6g}" for end in ends)

    def report(self, counts: Counter[str]) -> None:
        """Warn of the rows that have been counted, and take their keys out of the counts."""
        rows = counts.pop(BEYOND, 0)
        if not rows:
            return
        keys = [key for key, _ in counts.most_common() if key.startswith(BEYOND)]
        by_position = {int(key.removeprefix(BEYOND)): counts.pop(key) for key in keys}
        named = [
            f"{count:,} in {self.names[position]}, which went from {self._range_text(position)}"
            for position, count in list(by_position.items())[:_MOST_NAMED]
        ]
        warnings.warn(
            f"{rows:,} rows have a value well beyond the training range: {'; '.join(named)}. Their predictions and "
            "intervals are guesses. Check the units; the rows' novelty shows which they are.",
            DataWarning,
            stacklevel=2,
        )
