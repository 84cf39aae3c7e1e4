"""The stored form of a model as plain data and arrays, which is what a pickled estimator holds.

It has the keys and arrays of the model format, so it names no class of this package that is not public. Unlike a
saved model it may hold any object, so a user's kernel or loss is left to pickle, as is whatever reads centres that are
not in memory.
"""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse

from krr_dask import kernels, losses
from krr_dask._data.rows import Rows, read_block
from krr_dask._formats.facts import Facts, Tuning
from krr_dask._formats.identity import MODEL_KEYS, counted_keys
from krr_dask._model.basis import CENTERS
from krr_dask._model.model import Model
from krr_dask._settings import Settings
from krr_dask._solvers.choice import METHODS
from krr_dask._storage.manifest import FORMAT, newer
from krr_dask._storage.model_arrays import assemble_model, named_arrays, parts_among, unknown_part
from krr_dask._types import Matrix
from krr_dask._version import __version__
from krr_dask.kernels._bound import Space
from krr_dask.kernels._distance import Labelled

#: The key that marks a dictionary as one of the package's kernels or losses. No parameter can have this name.
_CLASS = "krr_dask:class"
#: The key that marks one as a kernel's values for named features.
_NAMES = "krr_dask:names"
_PUBLIC_CLASSES = {
    f"{module.__name__}:{name}": getattr(module, name) for module in (kernels, losses) for name in module.__all__
}
_PUBLIC_NAMES = {public: name for name, public in _PUBLIC_CLASSES.items()}
_SOURCE = "this pickle"


class Packer:
    """Replaces the package's kernels and losses by their public names and arguments, and back.

    An object that stands in several places is converted once, so that it is still one object afterwards.
    """

    def __init__(self, written_by: str | None = None) -> None:
        self._written_by = written_by or "of a later version"
        #: By the id of each source, which is kept so that its id is not reused: the source and its conversion.
        self._converted: dict[int, tuple[Any, Any]] = {}

    def pack(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._packed(value) for name, value in values.items()}

    def unpack(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._unpacked(value) for name, value in values.items()}

    def _packed(self, value: Any) -> Any:
        if isinstance(value, Labelled):
            return {_NAMES: value.names, "values": tuple(value)}
        if type(value) not in _PUBLIC_NAMES:
            return value
        if id(value) not in self._converted:
            names = [field.name for field in dataclasses.fields(value) if field.init]
            arguments = self.pack({name: getattr(value, name) for name in names})
            self._converted[id(value)] = value, {_CLASS: _PUBLIC_NAMES[type(value)], **arguments}
        return self._converted[id(value)][1]

    def _unpacked(self, value: Any) -> Any:
        if type(value) is dict and _NAMES in value:
            labelled = Labelled(value["values"])
            labelled.names = value[_NAMES]
            return labelled
        if type(value) is not dict or _CLASS not in value:
            return value
        if id(value) not in self._converted:
            self._converted[id(value)] = value, self._built(self.unpack(value))
        return self._converted[id(value)][1]

    def _built(self, arguments: dict[str, Any]) -> Any:
        name = arguments.pop(_CLASS)
        if name not in _PUBLIC_CLASSES:
            raise newer(_SOURCE, self._written_by, f"the class {name}")
        unknown = arguments.keys() - {field.name for field in dataclasses.fields(_PUBLIC_CLASSES[name])}
        if unknown:
            raise newer(_SOURCE, self._written_by, f"a {name} with the parameter {min(unknown)!r}")
        return _PUBLIC_CLASSES[name](**arguments)


def _features_as_held(table: Rows, number: int) -> Matrix:
    """Return a block's features in the type in which they are held, which may be far smaller than float64."""
    part = table.parts[number]
    given = block = read_block(int(table.offsets[number]), part, ())
    for step in table.steps:
        block = step(block)
    return part[0] if isinstance(part, tuple) and block.X is given.X else block.X


def _table_state(table: Rows) -> list[Matrix] | Rows:
    """Return a table's blocks. One that is not in memory may be too large to read, so it stays as it is if it can."""
    if table.is_temporary:
        return [table.block(number).X for number in range(len(table.parts))]
    if not table.in_memory:
        return table
    return [_features_as_held(table, number) for number in range(len(table.parts))]


def _table_from(blocks: list[Matrix] | Rows) -> Rows:
    if isinstance(blocks, Rows):
        return blocks
    offsets = np.cumsum([0, *(block.shape[0] for block in blocks)])
    sparse_width = sum(block.nnz for block in blocks) / int(offsets[-1]) if sparse.issparse(blocks[0]) else None
    parts = [(block, None, None) for block in blocks]
    return Rows(parts, offsets, blocks[0].shape[1], 0, sparse_width, in_memory=True)


def model_state(model: Model, packer: Packer) -> dict[str, Any]:
    """Return the model's stored form. Its arrays are the model's, and not copies."""
    return {
        "format": FORMAT,
        "written_by": __version__,
        "features": model.features,
        "settings": packer.pack(counted_keys(model.settings, MODEL_KEYS)),
        "classes": model.classes,
        "facts": model.facts.model_dump(exclude_unset=True),
        "arrays": named_arrays(model),
        "tables": {name: _table_state(table) for name, table in model.basis.tables().items()},
    }


def require_readable(state: dict[str, Any]) -> None:
    """Refuse a stored form that a later release wrote, if this one could misread it."""
    written_by = state["written_by"]
    if state["format"] > FORMAT:
        raise newer(_SOURCE, written_by, f"format {state['format']}")
    if unknown := state["settings"].keys() - Settings.model_fields.keys():
        raise newer(_SOURCE, written_by, f"the setting {min(unknown)!r}")
    if part := unknown_part(state["facts"]["solver"], [*state["arrays"], *state["tables"]]):
        raise newer(_SOURCE, written_by, part)


def model_from_state(state: dict[str, Any], packer: Packer) -> Model:
    """Return the model whose stored form this is."""
    # The settings were checked by the fit, and checking them again would copy any centres among them.
    settings = Settings.model_construct(**packer.unpack(state["settings"]))
    tables = {name: _table_from(blocks) for name, blocks in state["tables"].items()}
    space = Space(state["features"], sparse_width=tables[CENTERS].sparse_width if CENTERS in tables else None)
    facts = Facts.model_validate(state["facts"])
    return assemble_model(settings, facts, space, state["arrays"], tables, state["classes"])


def upgraded(pickled: Model) -> Model:
    """Return a model that release 0.2 pickled as an object, when one dictionary held the arrays of all its parts."""
    fields = dict(vars(pickled))
    arrays = fields.pop("arrays")
    fields["settings"] = Settings.model_construct(**vars(pickled.settings))  # with the defaults of later settings
    facts = dict(vars(pickled.facts))
    if facts["tuning"] is not None:
        facts["tuning"] = Tuning.model_construct(facts["tuning"].model_fields_set, **vars(facts["tuning"]))
    fields["facts"] = Facts.model_construct(pickled.facts.model_fields_set, **facts)
    return Model(
        **fields,
        signal_variance=arrays["signal_variance"],
        trend_coefficients=arrays.get("trend"),
        parts=parts_among(arrays, METHODS[pickled.facts.solver]),
    )
