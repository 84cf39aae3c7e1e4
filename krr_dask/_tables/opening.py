"""Which reader a file gets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from krr_dask._data.location import Location
from krr_dask._tables import formats
from krr_dask._tables.arrow_file import ArrowFile
from krr_dask._tables.binary import NpyFile, ParquetFile
from krr_dask._tables.delimited import DelimitedFile
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.file import TableFile
from krr_dask._tables.grid import GridFile, show_differing_scalars
from krr_dask._tables.hdf5_file import Hdf5File
from krr_dask._tables.libsvm import LibsvmFile, looks_like_libsvm
from krr_dask._tables.npz_file import open_npz
from krr_dask._tables.unpacking import require_one_member
from krr_dask._tables.zarr_file import ZarrFile
from krr_dask.errors import InputError

_TYPED: dict[str, Callable[[Location, float], TableFile]] = {
    "parquet": ParquetFile,
    "npy": NpyFile,
    "npz": open_npz,
    "hdf5": Hdf5File,
    "arrow": ArrowFile,
}


@dataclass(frozen=True)
class Opener:
    """Chooses the reader for each file. Its fields are the arguments of ``Table``."""

    wanted: Sequence[str]
    dialect: Dialect
    spare: float
    grids: bool
    features: Sequence[str]

    def open_all(self, locations: Iterable[Location]) -> list[TableFile]:
        """Open the files of one table."""
        files = list(map(self.open, locations))
        show_differing_scalars([file for file in files if isinstance(file, GridFile)])
        return files

    def open(self, location: Location) -> TableFile:
        """Open one file, by the format that the user gave, by its suffix, or by its first lines."""
        suffix = formats.suffix_of(location)
        kind = self.dialect.format or formats.KINDS.get(suffix, "")
        if kind in _TYPED:
            return _TYPED[kind](location, self.spare)
        if not kind and suffix in formats.FOREIGN:
            raise formats.unread_format(location, formats.FOREIGN[suffix])
        if suffix not in formats.TEXT and formats.is_zarr(location):
            return self._store(location)
        if not kind and suffix in formats.NETCDF:
            return GridFile(location, self.spare, self.wanted, self.features)
        try:
            require_one_member(location)
            if kind == "libsvm" or looks_like_libsvm(location):
                return LibsvmFile(location, self.spare)
            return DelimitedFile(location, self.wanted, self.dialect)
        except InputError as error:
            if not kind and suffix in formats.LIKELY_FOREIGN:
                raise formats.unread_format(location, formats.LIKELY_FOREIGN[suffix]) from error
            raise

    def _store(self, location: Location) -> TableFile:
        """Open a Zarr store as a grid if it is one, and otherwise as columns and matrices."""
        store = ZarrFile(location, self.spare)
        grid = GridFile(location, self.spare, self.wanted, self.features) if self.grids and store.is_grid else None
        return grid if grid and len(grid.sizes) > 1 and not grid.may_be_matrices(self.features) else store
