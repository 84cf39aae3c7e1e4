"""The lower triangle of a kernel matrix in Zarr, each tile computed on first use."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._linalg.tile_files import TileBuffer
from krr_dask._runtime.context import digest
from krr_dask._types import Array, Precision

FORMAT = 1
_buffers = threading.local()


def stored_bytes(rows: int, tile_rows: int, precision: Precision = np.float64) -> int:
    side = min(rows, tile_rows)
    count = -(-rows // side)
    return np.dtype(precision).itemsize * side * side * count * (count + 1) // 2


@dataclass(frozen=True)
class TileStore:
    """One tile is one chunk, so writers never share one. The array's name is a digest of all that it depends on.

    A chunk is its values and their CRC32C. Chunks are read and written directly, since Zarr decodes on one
    thread with two copies, which made a pass several times slower.
    """

    location: Location
    rows: int
    side: int
    precision: Precision

    @classmethod
    def open(
        cls, folder: Location, content: str, rows: int, tile_rows: int, precision: Precision = np.float64
    ) -> "TileStore":
        import zarr
        from zarr.codecs import BytesCodec, Crc32cCodec

        side = min(rows, tile_rows)
        prefix = "tiles" if precision is np.float64 else "float32-tiles"
        location = folder / f"{prefix}-{digest(FORMAT, content, rows, side)}.zarr"
        # Not ``du``, which fails if another fit renames a tile meanwhile.
        present = sum(file["size"] for file in location.fs.find(location.url, detail=True).values())
        location.require_space(
            stored_bytes(rows, side, precision) - present,
            "Storing the kernel tiles needs",
            "Use tiles='recompute', or another disk.",
        )
        # The description follows from the name, so it is written afresh: a damaged one cannot block the tiles.
        description: dict[str, Any] = {}
        zarr.create_array(
            description,
            shape=(rows, rows),
            chunks=(side, side),
            dtype=precision,
            fill_value=np.nan,
            serializer=BytesCodec(endian="little"),
            compressors=[Crc32cCodec()],
            attributes={"krr_dask_tiles": FORMAT},
        )
        (location / "zarr.json").write(description["zarr.json"].to_bytes())
        return cls(location, rows, side, precision)

    def _buffer(self) -> TileBuffer:
        """Return this thread's buffer, which is kept from tile to tile."""
        shape = self.side, self.side
        if getattr(_buffers, "kind", None) != (shape, self.precision):
            _buffers.tile = TileBuffer(shape, self.precision)
            _buffers.kind = shape, self.precision
        return _buffers.tile

    def tile(self, i: int, j: int, compute: Callable[[], Array]) -> Array:
        """Return tile (i, j) with ``i >= j``, computing and storing it if need be. Copy it to keep it past a call."""
        file = self.location / f"c/{i}/{j}"
        unpadded = tuple(slice(self.rows - k * self.side) for k in (i, j))
        buffer = self._buffer()
        if buffer.read(file):
            return buffer.values[unpadded]
        values = compute()
        if values.shape != buffer.values.shape:
            buffer.values[:] = np.nan
        buffer.values[unpadded] = values
        buffer.write(file)
        return values
