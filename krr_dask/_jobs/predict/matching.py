"""Which columns of a file are a stored model's features."""

from dataclasses import replace

import pyarrow as pa

from krr_dask._storage.manifest import Interface
from krr_dask._tables.binary import MATRIX
from krr_dask._tables.cells import note
from krr_dask._tables.coding import Coding, Column
from krr_dask._tables.names import is_unnamed
from krr_dask._tables.positions import Positions
from krr_dask._tables.table import Table
from krr_dask.errors import InputError


def named_coding(interface: Interface) -> Coding | None:
    """Return the job's coding, or the column names of a model fitted in Python."""
    if interface.coding is not None:
        return Coding.from_json(interface.coding)
    return Coding([Column(name, "number") for name in interface.feature_names]) if interface.feature_names else None


def _has_matrix(table: Table) -> bool:
    """Return whether the file holds features that have no names, and not merely a column that is called X."""
    if table.files[0].delimiter is not None or not table.header.has(MATRIX):
        return False
    if table.header.names == [MATRIX] and table.files[0].location.name.lower().endswith((".npy", ".zarr")):
        return True
    for batch, _ in table.batches([MATRIX], rows=16):
        values = batch.columns[MATRIX]
        return not isinstance(values, pa.Array) or pa.types.is_nested(values.type)
    return False


def _by_name(coding: Coding, table: Table) -> Coding:
    """Check that each feature has a different column.

    Names match whatever their case, so two of the model's could find the same column.
    """
    users: dict[int, str] = {}
    for column in coding.columns:
        other = users.setdefault(table.header.position(column.name), column.name)
        if other != column.name:
            raise InputError(
                f"{table.location} has one column for the model's features {other!r} and {column.name!r}. "
                "Give both, spelt exactly so."
            )
    return coding


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")


def _free_names(table: Table, keep: list[str]) -> list[str]:
    return [name for name in table.header.names if name not in keep and not is_unnamed(name)]


def _by_position(features: int, table: Table, keep: list[str]) -> Coding:
    """Take the file's columns in order, for a model whose features have no names."""
    names = _free_names(table, keep)
    if len(names) not in (1, features):
        raise InputError(
            f"The model was fitted on {features} unnamed features, but {table.location} has {len(names)} columns. "
            "Give just the features, in order, and name any others with --keep."
        )
    if not table.unnamed:
        note(f"The model was fitted without column names, so the file's columns are taken in order: {_listed(names)}.")
    return Coding([Column(name, "number", features // len(names)) for name in names])


def _renamed(coding: Coding, names: dict[str, str]) -> Coding:
    """Give the columns, and the conventions of each, the names that ``names`` has for them."""
    columns = [replace(column, name=names[column.name]) for column in coding.columns]
    conventions = {}
    for key, value in coding.conventions.items():
        subject, _, name = key.partition(" ")
        if subject not in ("date", "zone"):
            conventions[key] = value
        elif name in names:
            conventions[f"{subject} {names[name]}"] = value
    return replace(coding, columns=columns, conventions=conventions)


def _like_training_file(coding: Coding, trained: Positions, table: Table, keep: list[str]) -> Coding:
    """Match columns for a model whose training file had no header.

    Their number tells which of that file's columns are here.
    """
    features = [column.name for column in coding.columns]
    every = _free_names(table, [])
    layouts = trained.layouts(features)
    readings = [
        dict(zip(layouts[len(names)], names, strict=True))
        for names in (every, _free_names(table, keep))
        if len(names) in layouts
    ]
    if not readings:
        raise InputError(
            f"{table.location} has {len(every):,} columns, but the model was fitted on a file of {trained.columns:,} "
            "with no header. Give the same columns in the same order, with or without the target, or just the "
            f"{len(coding.columns):,} features. Name any others with --keep."
        )
    names = readings[0]
    doubtful = [names[name] for name in features if names[name] in keep]
    if readings[-1] != names and doubtful:
        raise InputError(
            f"Cannot tell whether {doubtful[0]!r} in {table.location} is a feature, or just a column to keep. Give the "
            "file a header, with the features named as in training: column_1, column_2, ..."
        )
    if any(names[name] != name for name in features):
        note(
            f"The columns {_listed([names[name] for name in features])} of {table.location} are taken for the "
            f"training file's {_listed(features)}."
        )
    return _renamed(coding, names)


def _in_model_order(coding: Coding, features: int, table: Table, keep: list[str]) -> Coding:
    """Match the columns of a file with no header, in order, to a model that has names."""
    wanted = [column.name for column in coding.columns]
    names = _free_names(table, keep)
    if [column.kind for column in coding.columns] == ["vector"]:
        return replace(coding, columns=_by_position(features, table, keep).columns)
    if len(names) != len(wanted):
        raise InputError(
            f"{table.location} has {len(names):,} columns and no header, but the model has {len(wanted):,} features: "
            f"{_listed(wanted)}. Give just those, in that order, and name any others with --keep; or add a header."
        )
    note(f"{table.location} has no header, so its columns are taken in the model's order: {_listed(wanted)}.")
    return _renamed(coding, dict(zip(wanted, names, strict=True)))


def _number_features(table: Table, trained: Positions, features: int) -> None:
    """Number a LIBSVM file's features as the model's are.

    The indices in a LIBSVM file need not reach the model's first feature, or its last.
    """
    if (numbering := table.numbering) is None:
        return
    if trained.first_index is None and numbering.first and numbering.width < features:
        note(f"{table.location} has neither the index 0 nor {features:,}, and is taken to number its features from 1.")
    first = numbering.first if trained.first_index is None else trained.first_index
    table.number_as(
        numbering._replace(first=first, width=features, dense=numbering.dense and features <= 2 * numbering.width)
    )


def match_columns(interface: Interface, features: int, table: Table, keep: list[str]) -> Coding:
    """Return the coding that reads the model's features from this table.

    Columns match by name where both have names, and by position only where one has none.
    """
    coding = named_coding(interface)
    features = features if coding is None or coding.texts else coding.numeric_width
    matrix = [Column(MATRIX, "vector", features)]
    trained = Positions.from_conventions(coding.conventions if coding else {})
    _number_features(table, trained, features)
    if coding is None or not (interface.job or interface.feature_names):
        return replace(
            coding or Coding([]), columns=matrix if _has_matrix(table) else _by_position(features, table, keep).columns
        )
    named = all(table.header.has(column.name) for column in coding.columns)
    if not (named or coding.texts) and _has_matrix(table):
        note(f"{table.location} holds a matrix without column names, so its columns are taken in the model's order.")
        return replace(coding, columns=matrix)
    if trained.columns and (table.unnamed or not any(table.header.has(column.name) for column in coding.columns)):
        return _like_training_file(coding, trained, table, keep)
    if table.unnamed and not named:
        return _in_model_order(coding, features, table, keep)
    return _by_name(coding, table)
