"""The neighbour preconditioner across regions: the sum of each region's share of Vecchia's inverse."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from krr_dask._linalg.cg import column_dots
from krr_dask._records import Record, stored
from krr_dask._runtime.runner import SerialRunner
from krr_dask._solvers.exact.regions.layout import Layout, MapRegion
from krr_dask._solvers.exact.regions.mail import Mail, delivered
from krr_dask._solvers.exact.regions.rounds import Rounds, Spread
from krr_dask._solvers.exact.regions.vectors import Iterate, Vectors
from krr_dask._solvers.preconditioners.vecchia import VecchiaInverse, VecchiaPattern, noises
from krr_dask._space.geometry import Geometry
from krr_dask._space.margins import Margins
from krr_dask._space.neighbors import maximin_gaps, neighbors_by_gaps
from krr_dask._types import Array


@dataclass(frozen=True, kw_only=True)
class _RegionInverse(VecchiaInverse):
    #: The order of the region's rows, followed by those that it receives.
    order: Array = stored("order")


@dataclass(frozen=True)
class _Done(Record):
    """The report of a task that has nothing to say."""


@dataclass(frozen=True)
class _Place:
    """A region's number, and the gaps that its coarse rows have in the order of the whole map."""

    number: int
    coarse: Array
    coarse_gaps: Array

    def gaps(self, region: MapRegion) -> Array:
        gaps = region.gaps.copy()
        gaps[self.coarse] = self.coarse_gaps
        return gaps


def _places(layout: Layout) -> list[_Place]:
    outlines = layout.outlines
    gaps = maximin_gaps(np.vstack([outline.coarse_places for outline in outlines]), SerialRunner().map)
    by_region = np.split(gaps, np.cumsum([len(outline.coarse) for outline in outlines]))
    return [_Place(number, outline.coarse, by_region[number]) for number, outline in enumerate(outlines)]


def _margins(
    region: MapRegion, place: _Place, *, geometry: Geometry, shift: float, corners: Array
) -> tuple[Margins, Mail]:
    """Return the region's margins, and send the place, the gap, the weight and the share of each."""
    chart = geometry.chart(region.X)
    margins = Margins.of(geometry, chart, place.gaps(region), region.scale**2, shift, corners, place.number)
    places = margins.means @ geometry.places(region.X)
    rows = np.column_stack([places, margins.sent_gaps, margins.sent_weights, margins.sent_shares])
    return margins, Mail(rows, margins.offsets)


def _inverse(
    region: MapRegion, margins: Margins, place: _Place, received: Mail, *, geometry: Geometry, shift: float, count: int
) -> tuple[_RegionInverse, _Done]:
    inside = np.column_stack([geometry.places(region.X), place.gaps(region), region.scale**2, margins.shares])
    rows = np.vstack([inside, received.rows])
    # Rows of like gaps go by their regions' numbers, so that all the regions agree on their order.
    by_region = np.insert(np.arange(len(inside), len(rows)), received.offsets[place.number], np.arange(len(inside)))
    run = SerialRunner().map
    ranked, neighbors = neighbors_by_gaps(
        rows[by_region, :-3] * geometry.embedded_units, rows[by_region, -3], count, run
    )
    order = by_region[ranked].astype(np.int32)
    pattern = VecchiaPattern(geometry, rows[order, :-3], neighbors, run, rows[order, -1])
    noise = noises(geometry, shift, rows[order, -2])
    del inside, rows, by_region
    return _RegionInverse(**vars(pattern.inverse(noise)), order=order), _Done()


def _sent(region: MapRegion, margins: Margins, iterate: Iterate) -> Mail:
    return Mail(margins.means @ (iterate.residual / region.scale[:, None]), margins.offsets)


def _applied(region: MapRegion, iterate: Iterate, *rest: Any, inverse_of: dict[int, int]) -> tuple[Vectors, Mail]:
    """Apply the region's inverses, and return the result at its own rows, with the reply for the others."""
    *inverses, received = rest
    values = np.vstack([iterate.residual / region.scale[:, None], received.rows])
    out = np.zeros(values.shape)
    for column, number in inverse_of.items():
        inverse = inverses[number]
        out[inverse.order, column] = inverse(values[inverse.order, column])
    inside, reply = np.split(out, [len(region.scale)])
    return Vectors(inside), Mail(reply.copy(), received.offsets)


def _added_up(
    region: MapRegion, margins: Margins, iterate: Iterate, inside: Vectors, replies: Mail
) -> tuple[Vectors, Array]:
    values = (inside.values + margins.means.T @ replies.rows) / region.scale[:, None]
    return Vectors(values), np.vstack([column_dots(values, iterate.conjugate), region.basis.T @ values])


@dataclass(frozen=True)
class RegionNeighbors:
    """The regions' margins, and their inverses for each of some shifts."""

    regions: Spread
    margins: Spread
    inverses: list[Spread]

    @classmethod
    def built(cls, rounds: Rounds, layout: Layout, geometry: Geometry, shifts: Array, count: int) -> "RegionNeighbors":
        """Build it with ``count`` neighbours for each row, from the files of an earlier run as far as those go."""
        places = _places(layout)
        work = partial(_margins, geometry=geometry, shift=float(shifts.max()), corners=layout.corners)
        margins, sent = rounds.build("margins", (Margins, Mail), work, [layout.regions], zip(places))
        arguments = list(zip(places, delivered(sent), strict=True))
        inverses = []
        for number, shift in enumerate(shifts):
            inverting = partial(_inverse, geometry=geometry, shift=shift, count=count)
            kinds = _RegionInverse, _Done
            inverses.append(rounds.build(f"inverse{number}", kinds, inverting, [layout.regions, margins], arguments)[0])
        return cls(layout.regions, margins, inverses)

    def apply(self, rounds: Rounds, iterate: Spread, inverse_of: dict[int, int]) -> tuple[Spread, Array, Array]:
        """Precondition the residuals of some columns, each by the inverse of its number. The other columns get zero.

        With the result come its products with the iterate's conjugates, and with the basis of the unpenalised terms.
        """
        received = delivered(rounds.read(_sent, [self.regions, self.margins, iterate]))
        work = partial(_applied, inverse_of=inverse_of)
        inside, replies = rounds.run(work, [self.regions, iterate, *self.inverses], zip(received))
        held = [self.regions, self.margins, iterate, inside]
        steered, reports = rounds.run(_added_up, held, zip(delivered(replies)))
        products = np.sum(reports, axis=0)
        return steered, products[0], products[1:]
