"""Writing a stream of tables to CSV, Parquet or Zarr."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from krr_dask._data.location import Location
from krr_dask.errors import InputError

_FORMATS = {
    "csv": "csv",
    "csv.gz": "csv",
    "tsv": "csv",
    "tsv.gz": "csv",
    "parquet": "parquet",
    "pq": "parquet",
    "zarr": "zarr",
}
_PART_ROWS = 4_000_000
_MARK = "krr_dask_predictions"


def output_format(location: Location, as_folder: bool = False) -> str:
    """By the name. Refuses an unknown one, and a folder that holds anything but earlier predictions."""
    name = location.name.lower()
    kind = next((kind for suffix, kind in _FORMATS.items() if name.endswith(f".{suffix}")), None)
    if kind != "zarr" and (as_folder or "." not in name or (kind != "csv" and location.fs.isdir(location.url))):
        kind = "folder"
    if kind is None:
        raise InputError(
            f"Cannot tell the format of {location}. End it with .csv, .parquet or .zarr, or with / for a folder "
            "of Parquet files."
        )
    names = location.names() if location.exists() and location.fs.isdir(location.url) else []
    if kind == "zarr" and "zarr.json" in names:
        ours = _MARK in json.loads((location / "zarr.json").read()).get("attributes", {})
    elif kind in ("zarr", "folder"):
        ours = all(re.fullmatch(r"predictions-\d+\.parquet", name) for name in names) and not location.fs.isfile(
            location.url
        )
    else:
        ours = not (location.exists() and location.fs.isdir(location.url))
    if not ours:
        raise InputError(f"{location} already holds something other than predictions. Choose another output.")
    return kind


def _inert(text: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula; a leading apostrophe keeps it text."""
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


def _write_file(location: Location, name: str, kind: str, tables: Iterable[Any]) -> None:
    with location.fs.open(location.url, "wb", compression="gzip" if name.endswith(".gz") else None) as file:
        writer = None
        for table in map(_for_spreadsheets, tables) if kind == "csv" else tables:
            if writer is None:
                schema, options = table.schema, pyarrow.csv.WriteOptions(delimiter="\t" if ".tsv" in name else ",")
                writer = (
                    pyarrow.csv.CSVWriter(file, schema, write_options=options)
                    if kind == "csv"
                    else pq.ParquetWriter(file, schema)
                )
            writer.write_table(table.cast(schema))
        if writer is not None:
            writer.close()


def _write_folder(location: Location, tables: Iterable[Any]) -> None:
    location.make_folder()
    remaining = iter(tables)

    def part(first: Any) -> Iterable[Any]:
        yield first
        rows = len(first)
        while rows < _PART_ROWS and (table := next(remaining, None)) is not None:
            yield table
            rows += len(table)

    for number, first in enumerate(remaining):
        _write_file(location / f"predictions-{number:06d}.parquet", "", "parquet", part(first))


def _write_zarr(location: Location, tables: Iterable[Any]) -> None:
    import zarr

    group, arrays = zarr.open_group(location.zarr_store(), mode="w", attributes={_MARK: 1}), {}
    for table in tables:
        for name, column in zip(table.column_names, table.columns, strict=True):
            numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
            values = column.to_numpy() if numeric else pc.cast(column, pa.string()).fill_null("").to_numpy().astype("T")
            if name not in arrays:
                dtype = str if not numeric else "float64" if name.startswith("prediction") else values.dtype
                arrays[name] = group.create_array(name.replace("/", "%2F"), shape=(0,), chunks=(1 << 16,), dtype=dtype)
            arrays[name].append(values)


def write_tables(location: Location, kind: str, tables: Iterable[Any], draft: Location) -> None:
    """Write to ``draft``, on the same file system, and move it into place when it is whole."""
    draft.remove()
    draft.parent.make_folder()
    if kind == "zarr":
        _write_zarr(draft, tables)
    elif kind == "folder":
        _write_folder(draft, tables)
    else:
        _write_file(draft, location.name.lower(), kind, tables)
    if kind in ("zarr", "folder"):
        location.remove()
    location.parent.make_folder()
    if location.local:
        os.replace(draft.url, location.url)
    else:
        for name in draft.files():
            location.fs.cp_file(f"{draft}{name}", f"{location}{name}")
        draft.remove()
