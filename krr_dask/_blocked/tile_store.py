"""The lower triangle of a kernel matrix in Zarr, each tile computed on first use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._runtime.context import digest
from krr_dask._types import Array

FORMAT = 1


def stored_bytes(rows: int, tile_rows: int) -> int:
    side = min(rows, tile_rows)
    count = -(-rows // side)
    return 8 * side * side * count * (count + 1) // 2


@dataclass(frozen=True)
class TileStore:
    """One tile is one chunk, so writers never share one. The array's name is a digest of all that it depends on."""

    array: Any

    @classmethod
    def open(cls, folder: Location, content: str, rows: int, tile_rows: int) -> "TileStore":
        import zarr
        from zarr.codecs import Crc32cCodec

        side = min(rows, tile_rows)
        location = folder / f"tiles-{digest(FORMAT, content, rows, side)}.zarr"
        present = location.fs.du(location.url) if location.exists() else 0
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
            compressors=[Crc32cCodec()],
            attributes={"krr_dask_tiles": FORMAT},
        )
        (location / "zarr.json").write(description["zarr.json"].to_bytes())
        array = zarr.open_array(location.zarr_store(), mode="r+", zarr_format=3)
        return cls(array.with_config({"write_empty_chunks": True}))

    def tile(self, i: int, j: int, compute: Callable[[], Array]) -> Array:
        """Tile (i, j) with ``i >= j``. A missing chunk reads as NaN, and a damaged one fails its checksum."""
        try:
            values = self.array.blocks[i, j]
            if not np.isnan(values[0, 0]):
                return values
        except ValueError:
            pass
        values = compute()
        side = self.array.chunks[0]
        try:
            self.array.blocks[i, j] = values
        except ValueError:  # Zarr reads a chunk at the array's edge before it writes to it
            from zarr.core.sync import sync

            sync((self.array.store_path / self.array.metadata.encode_chunk_key((i, j))).delete())
            self.array[i * side : (i + 1) * side, j * side : (j + 1) * side] = values
        return values
