"""A kriging model in a geostatistician's terms and the user's units. The fields are the stored keys."""

import math
from collections.abc import Sequence
from typing import Any

from krr_dask._formats.json_record import JsonRecord, Number


class FieldTerm(JsonRecord):
    """One kernel of distance. Its scales lie along its features, or along its axes if it has any."""

    kernel: str
    #: Its part of the sill. The terms of a product each have the product's.
    share: float
    features: list[int]
    #: Whether the first two features are degrees, for which km east and north stand.
    on_globe: bool
    length_scales: list[Number]
    #: Where the correlation has fallen to 5%.
    ranges: list[Number]
    axes: list[list[float]] | None = None

    def _directions(self, names: Sequence[str]) -> list[str]:
        labels = [names[feature] for feature in self.features]
        if self.on_globe:
            labels[:2] = ["east", "north"] if self.axes else ["km"] * 2
        if self.axes is None:
            return [label if label == "km" else f"in {label}" for label in labels]
        if len(labels) > 2:
            return [
                "along " + " ".join(f"{weight:+.3g} {label}" for weight, label in zip(axis, labels, strict=True))
                for axis in self.axes
            ]
        unit = "km " if self.on_globe else ""
        angles = (math.degrees(math.atan2(up, across)) % 180 for across, up in self.axes)
        return [f"{unit}at {angle:.0f}° from {labels[0]} towards {labels[1]}" for angle in angles]

    def text(self, lengths: list[Number], names: Sequence[str]) -> str:
        """Return some lengths with their directions."""
        pairs = zip(lengths, self._directions(names), strict=True)
        return ", ".join(dict.fromkeys(f"{length or math.inf:.4g} {direction}" for length, direction in pairs))


class Field(JsonRecord):
    #: For each target, on the scale that was fitted: the latent function's variance, and the noise at weight one.
    partial_sill: list[Number]
    nugget: list[Number]
    terms: list[FieldTerm]
    #: The factors of each of the trend's terms, which are features by position or x, y and z on the sphere. The
    #: intercept has none. And the terms' coefficients for the first target.
    trend_terms: list[list[int | str]]
    trend: list[Number]

    def _trend_text(self, names: Sequence[str]) -> str:
        parts = []
        for factors, coefficient in zip(self.trend_terms, self.trend, strict=True):
            labels = [factor if isinstance(factor, str) else names[factor] for factor in factors]
            parts.append(" ".join([f"{coefficient or 0:+.6g}", *labels]))
        return " ".join(parts).removeprefix("+")

    def rows(self, names: Sequence[str]) -> dict[str, Any]:
        """Return the lines that describe it, given the names of the model's features."""
        sills = [(partial or 0) + (nugget or 0) for partial, nugget in zip(self.partial_sill, self.nugget, strict=True)]
        rows: dict[str, Any] = {"sill": sills, "partial sill": self.partial_sill, "nugget": self.nugget}
        for number, term in enumerate(self.terms, 1):
            start = f"term {number}, " if len(self.terms) > 1 else ""
            rows[f"{start}covariance"] = term.kernel + (f", with {term.share:.0%} of the partial sill" if start else "")
            rows[f"{start}length scale"] = term.text(term.length_scales, names)
            rows[f"{start}range, to 5%"] = term.text(term.ranges, names)
        return rows | {"fitted trend": self._trend_text(names) or None}
