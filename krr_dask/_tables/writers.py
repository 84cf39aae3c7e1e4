"""Writing a stream of tables to CSV, Parquet or Zarr."""

import gzip
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from krr_dask._data.location import Location
from krr_dask._tables.grid_writer import OutputGrid, write_dataset
from krr_dask._types import Stream
from krr_dask.errors import InputError

_FORMATS = {
    "csv": "csv",
    "csv.gz": "csv",
    "tsv": "csv",
    "tsv.gz": "csv",
    "parquet": "parquet",
    "pq": "parquet",
    "zarr": "zarr",
    "nc": "netcdf",
}
_PART_ROWS = 4_000_000
_GROUP_ROWS = 1 << 17
#: A Parquet writer holds a description of each column of each row group until its file is closed.
_PIECE_BYTES = 1000
_PART_PIECES = 20_000
_MARK = "krr_dask_predictions"
_COLUMNS = "krr_dask_columns"


def _part_name(number: int) -> str:
    return f"predictions-{number:06d}.parquet"


def _is_our_zarr(location: Location, names: list[str]) -> bool:
    """Return whether the group holds predictions, and nothing that was added to them."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        attributes = json.loads((location / "zarr.json").read())["attributes"]
        arrays = set(names) - {"zarr.json", ".DS_Store"}
        if _COLUMNS in attributes:
            return arrays <= set(attributes[_COLUMNS])
        return _MARK in attributes and all((location / name / "zarr.json").exists() for name in arrays)
    return False


def _require_ours(location: Location, kind: str) -> None:
    """Raise unless the output is absent, is a single file, or holds only earlier predictions."""
    names = location.names()
    if kind not in ("zarr", "folder"):
        replaceable = not names and not (location.local and os.path.isdir(location.url))
    elif kind == "zarr" and names:
        replaceable = _is_our_zarr(location, names)
    else:
        replaceable = not location.is_file() and names == [_part_name(number) for number in range(len(names))]
    if not replaceable:
        raise InputError(f"{location} already holds something other than predictions. Choose another output.")


def output_format(location: Location, as_folder: bool = False) -> str:
    """Return the format that an output's name asks for.

    Refuse an unknown one, and a folder that holds anything but earlier predictions.
    """
    name = location.name.lower()
    if name == "-":
        raise InputError(
            "Predictions are written to a file, not to standard output. Give a name such as predictions.csv."
        )
    kind = next((kind for suffix, kind in _FORMATS.items() if name.endswith(f".{suffix}")), None)
    if kind != "zarr" and (as_folder or "." not in name or (kind != "csv" and location.fs.isdir(location.url))):
        kind = "folder"
    if kind is None:
        raise InputError(
            f"Cannot tell the format of {location}. End it with .csv, .parquet, .zarr or .nc, or with / for a folder "
            "of Parquet files."
        )
    _require_ours(location, kind)
    return kind


def _group_bytes(memory: float) -> float:
    """Return how much of the output to gather before writing it, for a writer that may use this much memory."""
    return min(max(memory / 4, 16e6), 256e6)


def fits_one_file(rows: int, columns: int, memory: float) -> bool:
    """Return whether a writer with this much memory can make one Parquet file of this many numbers."""
    groups = rows / min(_GROUP_ROWS, _group_bytes(memory) / (8 * columns))
    return _PIECE_BYTES * columns * groups <= memory / 2


def _gathered(tables: Iterable[Any], memory: float) -> Iterator[Any]:
    """Join short tables into longer ones. Each write has a cost for every column, in time and for Parquet in memory."""
    waiting: list[Any] = []
    size = 0
    for table in tables:
        waiting.append(table)
        size += table.nbytes
        if size >= _group_bytes(memory) or sum(map(len, waiting)) >= _GROUP_ROWS:
            yield _joined(waiting)
            size = 0
    if waiting:
        yield _joined(waiting)


def _joined(waiting: list[Any]) -> Any:
    """Concatenate the tables and empty the list, so that the rows are freed once they are written."""
    joined = pa.concat_tables(waiting, promote_options="permissive")
    waiting.clear()
    return joined


def _inert(text: Any) -> Any:
    """Put an apostrophe before each cell that starts like a formula, which a spreadsheet would otherwise run."""
    formula = pc.and_(
        pc.match_substring_regex(text, r"^\s*[=+\-@\t\r]"),
        pc.invert(pc.match_substring_regex(text, r"^[+-]?\d+(\.\d+)?$")),
    )
    return pc.if_else(formula, pc.replace_substring_regex(text, r"(?s)^(.*)$", r"'\1"), text)


def _for_spreadsheets(table: Any) -> Any:
    columns = []
    for column in table.columns:
        if pa.types.is_nested(column.type):
            raise InputError(f"CSV cannot hold {column.type} values. Write Parquet instead.")
        plain = pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type)
        columns.append(column if plain else _inert(pc.cast(column, pa.string())))
    return pa.table(columns, names=_inert(pa.array(table.column_names)).to_pylist())


def _csv_bytes(table: Any, schema: Any, name: str, header: bool) -> bytes:
    """Return a table as a piece of the CSV or TSV file ``name``. Compressed pieces too can be joined end to end."""
    sink = pa.BufferOutputStream()
    rows = max(1, min(1024, (1 << 16) // len(schema)))
    options = pyarrow.csv.WriteOptions(
        include_header=header, delimiter="\t" if ".tsv" in name else ",", batch_size=rows
    )
    pyarrow.csv.write_csv(_for_spreadsheets(table).cast(schema), sink, options)
    return gzip.compress(sink.getvalue(), 6) if name.endswith(".gz") else bytes(sink.getvalue())


def _write_csv(location: Location, name: str, tables: Iterator[Any], stream: Stream) -> None:
    with location.fs.open(location.url, "wb") as file:
        if (first := next(tables, None)) is not None:
            schema = _for_spreadsheets(first[:0]).schema
            numbered = enumerate(itertools.chain([first], tables))
            for piece in stream(_csv_bytes, ((table, schema, name, number == 0) for number, table in numbered)):
                file.write(piece)


def _write_parquet(location: Location, tables: Iterable[Any]) -> None:
    with ExitStack() as stack:
        file = stack.enter_context(location.fs.open(location.url, "wb"))
        writer = None
        for table in tables:
            if writer is None:
                repeating = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
                schema = table.schema
                writer = stack.enter_context(pq.ParquetWriter(file, schema, use_dictionary=repeating))
            writer.write_table(table.cast(schema))
            del table  # before the next is gathered


def _write_folder(location: Location, tables: Iterator[Any]) -> None:
    """Write numbered Parquet files, each with a bounded number of rows and of column chunks."""
    location.make_folder()
    ahead = list(itertools.islice(tables, 1))

    def part() -> Iterator[Any]:
        rows = pieces = 0
        while ahead and rows < _PART_ROWS and pieces < _PART_PIECES:
            rows += len(ahead[0])
            pieces += ahead[0].num_columns
            yield ahead.pop()
            ahead.extend(itertools.islice(tables, 1))

    for number in itertools.takewhile(lambda _: ahead, itertools.count()):
        _write_parquet(location / _part_name(number), part())


def _write_zarr(location: Location, tables: Iterable[Any]) -> None:
    """Write a Zarr group with an array for each column, and mark it as predictions."""
    import zarr

    # Zarr's own removals, on overwriting and of empty chunks, take a remote path for a pattern.
    group = zarr.create_group(location.zarr_store())
    arrays: dict[str, Any] = {}
    for table in tables:
        for name, column in zip(table.column_names, table.columns, strict=True):
            numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
            values = column.to_numpy() if numeric else pc.cast(column, pa.string()).fill_null("").to_numpy().astype("T")
            if name not in arrays:
                dtype: Any = str
                if numeric:
                    dtype = "float64" if name.startswith("prediction") else values.dtype
                arrays[name] = group.create_array(
                    name.replace("/", "%2F"),
                    shape=(0,),
                    chunks=(min(max(len(table), 1), 1 << 16),),
                    dtype=dtype,
                    dimension_names=["row"],  # without which xarray opens no array
                    config={"write_empty_chunks": True},
                )
            arrays[name].append(values)
        del table  # before the next is gathered
    group.update_attributes({_MARK: 1, _COLUMNS: [array.basename for array in arrays.values()]})


def _clear(location: Location) -> None:
    """Empty a folder, in an order that leaves at every moment something that the next run knows as predictions."""
    for name in sorted(location.names(), key=lambda name: (name != "zarr.json", name), reverse=True):
        (location / name).remove()


def _move(draft: Location, location: Location, is_folder: bool) -> None:
    """Put a finished draft in the output's place: by renaming where that is possible, and otherwise by copying."""
    location.parent.make_folder()
    if is_folder:
        _clear(location)
        location.remove_if_empty()  # a link or a mount point stays, and is copied into
    if location.local and not (is_folder and location.exists()):
        os.replace(draft.url, location.url)
        return
    for name in sorted(draft.files(), key=lambda name: name != "/zarr.json"):
        Location(f"{location}{name}", location.options).parent.make_folder()
        location.fs.cp_file(f"{draft}{name}", f"{location}{name}")


def write_tables(
    location: Location,
    kind: str,
    tables: Iterable[Any],
    draft: Location,
    memory: float,
    stream: Stream = itertools.starmap,
    grid: OutputGrid | None = None,
) -> None:
    """Write to ``draft``, on the same file system, and move it into place when it is whole.

    ``stream`` formats text. With a ``grid``, the rows are its cells, and the kind is NetCDF or Zarr.
    """
    draft.remove()
    draft.parent.make_folder()
    try:
        with location.named_in_errors():
            if grid is not None:
                dataset = grid.dataset(location, kind == "netcdf", tables)
                marks = {_MARK: 1, _COLUMNS: list(dataset.variables)} if kind == "zarr" else {}
                write_dataset(dataset.assign_attrs(marks), draft, kind == "netcdf")
            elif kind == "zarr":
                _write_zarr(draft, _gathered(tables, memory))
            elif kind == "folder":
                _write_folder(draft, _gathered(tables, memory))
            elif kind == "csv":
                _write_csv(draft, location.name.lower(), iter(tables), stream)
            else:
                _write_parquet(draft, _gathered(tables, memory))
            _require_ours(location, kind)  # much time may have passed since it was first checked
            _move(draft, location, kind in ("zarr", "folder"))
    finally:
        with suppress(OSError):
            draft.remove()
