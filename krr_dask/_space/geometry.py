"""A kernel of distances, in the form that compiled loops evaluate between any few points."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from krr_dask._data.rows import dense
from krr_dask._space.frame import Axis, Frame
from krr_dask._space.globe import EARTH_KM, in_radians, in_space
from krr_dask._tiles import loops
from krr_dask._tiles.profiles import MaternTable, Profile, packed_profiles
from krr_dask._types import Array, Matrix

#: For each profile: the power of the distance at which it stops being smooth, and where it falls below 2^-64.
_PROFILES: dict[Profile, tuple[float, float]] = {
    loops.MATERN_1: (1, 64.0),
    loops.MATERN_3: (3, 70.0),
    loops.MATERN_5: (5, 74.0),
}
_GAUSSIAN = np.inf, 8.0
#: A feature by its position, or a coordinate along a rotated axis.
Coordinate = int | Axis


@dataclass(frozen=True)
class Distance:
    """The term ``profile(metric(scales * (x - z)))`` on some columns. If ``spherical``, the first two are degrees."""

    metric: int
    profile: Profile
    columns: tuple[Coordinate, ...]
    scales: tuple[float, ...]
    spherical: bool = False

    @property
    def shape(self) -> tuple[float, float]:
        """The power of the distance at which the profile stops being smooth, and the distance where it vanishes."""
        if isinstance(self.profile, MaternTable):
            return 2 * self.profile.nu, _PROFILES[loops.MATERN_5][1]
        return _PROFILES[loops.MATERN_1] if self.metric == loops.MANHATTAN else _PROFILES.get(self.profile, _GAUSSIAN)


class Program(NamedTuple):
    """A geometry as arrays: the steps of ``loops.Operands`` without their points' places, and each term's scales."""

    steps: Array
    factors: Array
    scales: Array
    #: It has a default for the pickles of release 0.2, which hold programs.
    tables: Array = np.empty((0, loops.TABLE_TERMS))


@dataclass(frozen=True)
class Geometry:
    """A kernel that is made of distances alone, as a postfix program.

    Its *chart* is the columns that it sees, with angles in radians, and a tree's boxes are cut there. Distances are
    taken in its *embedding*, where a longitude and a latitude become three coordinates.
    """

    #: In postfix order: terms, and operations with their factors.
    steps: tuple[Distance | tuple[int, float], ...]

    def _renamed(self, rename: Callable[[Any], Coordinate]) -> "Geometry":
        def renamed(term: Distance) -> Distance:
            return replace(term, columns=tuple(map(rename, term.columns)))

        return Geometry(tuple(renamed(step) if isinstance(step, Distance) else step for step in self.steps))

    def on_columns(self, columns: Array) -> "Geometry":
        """Return the geometry for rows in which its features are at these positions."""

        def moved(column: Coordinate) -> Coordinate:
            if isinstance(column, Axis):
                return Axis(column.frame.on_columns(columns), column.number)
            return int(columns[column])

        return self._renamed(moved)

    def in_frame(self, frame: Frame) -> "Geometry | None":
        """Return the geometry whose features are the frame's coordinates, or None if it has a frame already."""
        return None if self.frames else self._renamed(partial(Axis, frame))

    def scaled(self, factor: float) -> "Geometry":
        return Geometry((*self.steps, (loops.SCALE, factor)))

    def joined(self, operation: int, other: "Geometry | None") -> "Geometry | None":
        """Return the sum or product of two geometries, or None if only one takes some column as an angle."""
        if other is None:
            return None
        both = Geometry((*self.steps, *other.steps, (operation, 1.0)))
        flat = {column for term in both.terms if not term.spherical for column in term.columns}
        return None if both.spherical and flat.intersection(both.columns[:2]) else both

    @cached_property
    def terms(self) -> list[Distance]:
        return [step for step in self.steps if isinstance(step, Distance)]

    @property
    def spherical(self) -> bool:
        return any(term.spherical for term in self.terms)

    @property
    def is_sum(self) -> bool:
        """Whether terms are added anywhere in it."""
        return any(not isinstance(step, Distance) and step[0] == loops.ADD for step in self.steps)

    @cached_property
    def columns(self) -> list[Coordinate]:
        terms = sorted(self.terms, key=lambda term: not term.spherical)
        return list(dict.fromkeys(column for term in terms for column in term.columns))

    @cached_property
    def frames(self) -> list[Frame]:
        return list(dict.fromkeys(column.frame for column in self.columns if isinstance(column, Axis)))

    def chart(self, X: Matrix) -> Array:
        """Return the rows' coordinates in the chart, as a new array."""
        framed = {frame: frame(X) for frame in self.frames}
        if framed:
            parts = [
                framed[column.frame][:, column.number] if isinstance(column, Axis) else dense(X[:, [column]])
                for column in self.columns
            ]
            chart = np.column_stack(parts)
        else:
            chart = np.array(dense(X[:, self.columns]), order="C")
        if self.spherical:
            chart[:, :2] = in_radians(chart)
        return chart

    @property
    def has_inverse_chart(self) -> bool:
        """Whether ``rows_at`` serves: its coordinates are all features, or all axes of one frame."""
        return len({column.frame if isinstance(column, Axis) else None for column in self.columns}) == 1

    def rows_at(self, chart: Array, features: int) -> Array:
        """Return rows that lie at these places of the chart, with zero in the features that it does not see."""
        rows = np.zeros((len(chart), features))
        if self.spherical:
            chart = np.column_stack([np.degrees(chart[:, 0]), np.clip(np.degrees(chart[:, 1]), -90, 90), chart[:, 2:]])
        if not self.frames:
            rows[:, np.array(self.columns)] = chart
            return rows
        (frame,) = self.frames
        coordinates = np.zeros((len(chart), len(frame.matrix[0])))
        coordinates[:, [column.number for column in self.columns if isinstance(column, Axis)]] = chart
        rows[:, list(frame.columns)] = frame.inverse(coordinates)
        return rows

    def embedded(self, chart: Array) -> Array:
        return in_space(chart) if self.spherical else chart

    def places(self, X: Matrix) -> Array:
        """Return the rows' coordinates in the embedding."""
        return self.embedded(self.chart(X))

    def _scales(self, step: Distance | tuple[int, float]) -> Array:
        by_column = dict(zip(step.columns, step.scales, strict=True)) if isinstance(step, Distance) else {}
        return np.array([by_column.get(column, 0.0) for column in self.columns])

    @cached_property
    def program(self) -> Program:
        scales = np.array([self._scales(step) for step in self.steps])
        scales = np.hstack([scales[:, :1], scales]) if self.spherical else scales
        steps = np.zeros((len(scales), loops.Z_OFFSET_AT + 1), np.int64)
        factors = np.ones(len(scales))
        profiles, tables = packed_profiles([step.profile if isinstance(step, Distance) else 0 for step in self.steps])
        for number, step in enumerate(self.steps):
            if isinstance(step, Distance):
                steps[number, : loops.X_AT] = loops.TERM, step.metric, profiles[number], scales.shape[1]
            else:
                steps[number, loops.OPERATION], factors[number] = step
        return Program(steps, factors, scales, tables)

    @cached_property
    def variance(self) -> float:
        """The kernel's value k(x, x)."""
        stack: list[float] = []
        for step in self.steps:
            if isinstance(step, Distance):
                stack.append(1.0)
            elif step[0] == loops.SCALE:
                stack[-1] *= step[1]
            else:
                last = stack.pop()
                stack[-1] = stack[-1] + last if step[0] == loops.ADD else stack[-1] * last
        return stack[0]

    @property
    def embedded_units(self) -> Array:
        """What each coordinate is multiplied by to measure distances as the narrowest term does."""
        return self.program.scales.max(axis=0)

    @property
    def units(self) -> Array:
        """What each coordinate of the chart is multiplied by to measure distances as the narrowest term does."""
        units = self.embedded_units
        return np.concatenate([EARTH_KM * units[:2], units[3:]]) if self.spherical else units

    @property
    def roughness(self) -> float:
        """The least power of the distance at which a term stops being smooth; infinite for Gaussians."""
        return min(term.shape[0] for term in self.terms)

    @property
    def reach(self) -> float:
        """The distance, in ``units``, past which the kernel is zero to all digits."""
        scales = np.array([self._scales(term) for term in self.terms])
        with np.errstate(divide="ignore"):
            return float(np.max((scales.max(axis=0) / scales).max(axis=1) * [term.shape[1] for term in self.terms]))

    @property
    def has_one_metric(self) -> bool:
        """Whether its terms measure distance alike, and smoothly, so that one tree of boxes suits them all.

        A kink or a narrow ridge along an axis never ends, however far apart two boxes are.
        """
        scales = np.array([self._scales(term) for term in self.terms])
        shares = scales / scales.max(axis=0)
        alike = np.all(shares.min(axis=1) >= np.maximum(shares.max(axis=1) / 4, 1e-3))
        return bool(alike) and (len(self.columns) == 1 or all(term.metric == loops.SQUARED for term in self.terms))
