"""The lower triangle of a kernel matrix in Zarr, each tile computed on first use."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np

from krr_dask._data.location import Location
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

    def _read(self, file: Location) -> Array | None:
        """Return the chunk, or None if it is missing or damaged. It is valid until this thread reads the next."""
        size = 8 * self.side**2
        if len(getattr(_buffers, "chunk", ())) != size + 4:
            _buffers.chunk = np.empty(size + 4, np.uint8)
        chunk = _buffers.chunk
        try:
            whole = file.read_into(chunk.data) == len(chunk)
        except FileNotFoundError:
            return None
        if not whole or google_crc32c.value(chunk[:size]) != chunk[size:].view("<u4")[0]:
            return None
        return chunk[:size].view("<f8").reshape(self.side, self.side)

    def tile(self, i: int, j: int, compute: Callable[[], Array]) -> Array:
        """Return tile (i, j) with ``i >= j``, computing and storing it if need be. Copy it to keep it past a call."""
        file = self.location / f"c/{i}/{j}"
        unpadded = tuple(slice(self.rows - k * self.side) for k in (i, j))
        if (stored := self._read(file)) is not None:
            return stored[unpadded]
        values = compute()
        chunk = _buffers.chunk
        padded = chunk[:-4].view("<f8").reshape(self.side, self.side)
        if values.shape != padded.shape:
            padded[:] = np.nan
        padded[unpadded] = values
        chunk[-4:].view("<u4")[0] = google_crc32c.value(chunk[:-4])
        file.write(chunk.data)
        return values
