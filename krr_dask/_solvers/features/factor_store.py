"""Where the tiled route's m x m factors are made and kept."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from krr_dask._data.location import Location
from krr_dask._linalg.tiled_cholesky import Source, factorise, finished_columns
from krr_dask._linalg.triangle import TiledTriangle
from krr_dask._runtime.context import Context
from krr_dask._runtime.runner import Runner
from krr_dask._types import Precision, Stream


@dataclass(frozen=True)
class Tiling:
    #: The rows of a tile.
    side: int
    #: The bytes of tiles that the driver may hold.
    room: float


@dataclass(frozen=True)
class FactorStore:
    """Factors of one order, each in a folder whose name says all that it was made from."""

    #: Makes the tiles. Solves are a chain of small steps, so they stay on the driver's threads.
    runner: Runner
    folder: Location
    order: int
    side: int
    #: Whether every tile needs a file: for the workers to read, or to resume from.
    filed: bool

    @classmethod
    def of(cls, context: Context, order: int, side: int) -> "FactorStore":
        lasting = context.journal.lasting
        # A probe must outlive the fit's own folder.
        shared = context.runner.sees(context.scratch.parent if lasting else context.scratch)
        runner = context.runner if shared else context.runner.local
        return cls(runner, context.scratch / "factors", order, side, lasting or runner.remote)

    @property
    def nearby(self) -> Stream:
        """The stream of tasks on the driver's threads."""
        return self.runner.local.stream

    def triangle(self, name: str, precision: Precision, room: float) -> TiledTriangle:
        return TiledTriangle(self.order, self.side, precision, self.folder / name, room, self.filed)

    def for_tasks(self, factor: TiledTriangle) -> TiledTriangle:
        """Return the factor in the form that the runner's tasks can read."""
        return factor.for_workers() if self.runner.remote else factor

    def remove_unless(self, wanted: Callable[[str], bool]) -> None:
        for name in self.folder.names():
            if not wanted(name):
                (self.folder / name).remove()

    def fill(
        self, context: Context, factor: TiledTriangle, source: Source, before: Callable[[], object] = bool
    ) -> None:
        """Make the tiles that are missing, calling ``before`` if there are any."""
        if (first := finished_columns(factor)) == factor.count:
            return
        before()
        context.progress.resumed(first, "tile column")
        stream = partial(self.runner.stream, window=factor.count)
        for share in factorise(stream, self.for_tasks(factor), self.runner.share(source), first):
            context.progress.update(f"{share:.0%} of a factor of order {self.order:,}", share)
