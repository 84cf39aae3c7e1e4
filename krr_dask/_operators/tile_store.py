"""The lower triangle of a kernel matrix in Zarr, each tile computed on first use."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._linalg.tile_files import TileBuffer
from krr_dask._runtime.context import digest
from krr_dask._types import Array

FORMAT = 1
_buffers = threading.local()


def stored_bytes(rows: int, tile_rows: int) -> int:
    side = min(rows, tile_rows)
    count = -(-rows // side)
    return 8 * side * side * count * (count + 1) // 2


@dataclass(frozen=True)
class TileStore:
    """One tile is one chunk, so writers never share one. The array's name is a digest of all that it depends on.

    A chunk is its values and their CRC32C. Chunks are read and written directly, since Zarr decodes on one
    thread with two copies, which made a pass several times slower.
    """

    location: Location
    rows: int
    side: int

    @classmethod
    def open(cls, folder: Location, content: str, rows: int, tile_rows: int) -> "TileStore":
        import zarr
        from zarr.codecs import BytesCodec, Crc32cCodec

        side = min(rows, tile_rows)
        location = folder / f"tiles-{digest(FORMAT, content, rows, side)}.zarr"
        # Not ``du``, which fails if another fit renames a tile meanwhile.
        present = sum(file["size"] for file in location.fs.find(location.url, detail=True).values())
        location.require_space(
            stored_bytes(rows, side) - present,
            "Storing the kernel tiles needs",
            "Use tiles='recompute', or another disk.",
        )
        # The description follows from the name, so it is written afresh: a damaged one cannot block the tiles.
        description: dict[str, Any] = {}
        zarr.create_array(
            description,
            shape=(rows, rows),
            chunks=(side, side),
            dtype="float64",
            fill_value=np.nan,
            serializer=BytesCodec(endian="little"),
            compressors=[Crc32cCodec()],
            attributes={"krr_dask_tiles": FORMAT},
        )
        (location / "zarr.json").write(description["zarr.json"].to_bytes())
        return cls(location, rows, side)

    def _buffer(self) -> TileBuffer:
        """Return this thread's buffer, which is kept from tile to tile."""
        shape = self.side, self.side
        if not hasattr(_buffers, "tile") or _buffers.tile.values.shape != shape:
            _buffers.tile = TileBuffer(shape, np.float64)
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
