"""Dask inputs as arrays whose rows belong together, on every pass.

Dask plans each selection of a frame apart, so X and y would each get partitions and an order of their own. Here they
come from one graph, and inputs that cannot are refused.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from krr_dask._data import graphs
from krr_dask._data.arrays import dask_rows, is_dask
from krr_dask._data.graphs import Graph
from krr_dask._data.named import is_counting, is_dask_frame, is_frame, labels
from krr_dask._data.rows import unmasked
from krr_dask._data.sizes import size_text
from krr_dask._data.unchanged import same, signature, unchanged
from krr_dask._types import Array
from krr_dask.errors import BudgetError, InputError

#: Turns one partition of a frame into an array.
Convert = Callable[[Any], Array]


@dataclass(frozen=True)
class _Index:
    """Digests of a frame's row labels, which add up over its partitions."""

    count: int = 0
    unordered: int = 0
    ordered: int = 0
    unique: bool = True
    #: Whether the labels are more than a count of each partition's rows.
    telling: bool = False

    @classmethod
    def of(cls, index: Any) -> "_Index":
        import pandas as pd

        hashes = pd.util.hash_pandas_object(index).to_numpy()
        ordered = int(hashes @ np.arange(len(index), dtype=np.uint64))
        telling = len(index) > 0 and (index.name is not None or not is_counting(index))
        return cls(len(index), int(hashes.sum()), ordered, index.is_unique, telling)

    def __add__(self, later: "_Index") -> "_Index":
        return _Index(
            self.count + later.count,
            (self.unordered + later.unordered) % 2**64,
            (self.ordered + later.ordered + self.count * later.unordered) % 2**64,
            self.unique and later.unique,
            self.telling or later.telling,
        )


@dataclass
class _Input:
    """What is known of one input's rows. Each key gives a block's values, and its index or None."""

    name: str
    keys: Sequence[Any] = ()
    #: An array of no rows.
    outline: Any = None
    lengths: Sequence[Any] = ()
    #: The steps that chose its order, and the number of tasks that they start from.
    steps: dict[str, str] = field(default_factory=dict)
    sources: int = 0
    index: _Index | None = None
    signatures: Sequence[Array] = ()


def _require_room(name: str, size: float, limit: float) -> None:
    """Raise if one partition of ``size`` bytes passes the memory limit."""
    if size > limit:
        raise BudgetError(
            f"One partition of {name} takes {size_text(size)}, but the memory limit is {size_text(limit)}. "
            "Save or repartition it in smaller parts, or raise the limit."
        )


def _within_limit(partition: Any, convert: Convert, name: str, limit: float) -> Array:
    """Convert a partition, but refuse one whose array would pass the limit before that is made."""
    outline = convert(partition.iloc[:0])
    _require_room(name, len(partition) * outline.itemsize * int(np.prod(outline.shape[1:])), limit)
    return convert(partition)


def _converted(*partitions: Any, converts: Sequence[Convert]) -> tuple[Any, ...]:
    return tuple((convert(part), part.index) for convert, part in zip(converts, partitions, strict=True))


def _without_index(block: Any) -> tuple[Any, None]:
    return unmasked(block), None


def _joined(frames: Sequence[Any], converts: Sequence[Convert]) -> Any:
    """Return one Dask collection whose partitions hold the converted partitions of all these frames."""
    import dask.dataframe as dd

    function = graphs.Opaque(partial(_converted, converts=converts))
    options = {"enforce_metadata": False, "align_dataframes": False, "clear_divisions": True}
    return dd.map_partitions(function, *frames, meta=(None, object), **options)


def _from_frames(frames: dict[str, Any], converts: Mapping[str, Convert], graph: Graph) -> list[_Input]:
    """Add the frames' tasks to the graph. It is not optimised further, as that would merge partitions."""
    groups: dict[int, list[str]] = {}
    for name, frame in frames.items():
        groups.setdefault(graphs.partition_count(frame), []).append(name)
    inputs = []
    for names in groups.values():
        joined = _joined([frames[name] for name in names], [converts[name] for name in names])
        steps = graphs.reorderings(joined.dask)
        narrow = joined.simplify()
        # Simplifying reads only the columns in use, but it may give X and y a shuffle each.
        if not steps or (len(groups) == 1 and len(graphs.reorderings(narrow.dask)) <= len(steps)):
            joined = narrow
        graph.update(joined.dask)
        keys = joined.__dask_keys__()
        for position, name in enumerate(names):
            task_name = graphs.unique_name("partition")
            frame = frames[name]
            tasks = {(task_name, number): (itemgetter(position), key) for number, key in enumerate(keys)}
            graph.update(tasks)
            shared = {step: kind for step, kind in graphs.reorderings(frame.dask).items() if step in steps}
            sources = graphs.task_counts(graph, keys)[0]
            inputs.append(_Input(name, list(tasks), converts[name](frame._meta), [np.nan] * len(keys), shared, sources))
    return inputs


def _from_array(name: str, array: Any, graph: Graph) -> _Input:
    """Add a Dask array's tasks to the graph, and describe its rows."""
    from dask.core import flatten

    array = dask_rows(array)
    task_name = graphs.unique_name("block")
    keys = list(flatten(array.__dask_keys__()))
    needed = graphs.culled(dict(array.__dask_graph__()), keys)
    tasks = {(task_name, number): (_without_index, key) for number, key in enumerate(keys)}
    graph.update(needed | tasks)
    steps = graphs.reorderings(needed)
    outline = np.empty((0, *array.shape[1:]), array.dtype)
    return _Input(name, list(tasks), outline, array.chunks[0], steps, graphs.task_counts(needed, keys)[0])


def _facts(block: tuple[Any, Any], name: str, limit: float) -> tuple[Array, _Index | None]:
    values, index = block
    _require_room(name, getattr(values, "nbytes", 0), limit)
    return signature(values), None if index is None else _Index.of(index)


def _measure(inputs: Sequence[_Input], graph: Graph, threads: int | None, limit: float) -> bool:
    """Read every block for its length, index and signature. Return whether a block that is read again is the same."""

    def read(wanted: list[tuple[_Input, Any]]) -> dict[Any, Any]:
        task_name = graphs.unique_name("measure")
        tasks = {
            (task_name, n): (partial(_facts, name=source.name, limit=limit), key)
            for n, (source, key) in enumerate(wanted)
        }
        return dict(zip((key for _, key in wanted), graphs.run(graph | tasks, list(tasks), threads), strict=True))

    found = read([(source, key) for source in inputs for key in source.keys])
    for source in inputs:
        source.signatures, indexes = zip(*(found[key] for key in source.keys), strict=True)
        source.lengths = [int(facts[0]) for facts in source.signatures]
        source.index = None if indexes[0] is None else sum(indexes, _Index())
    again = read([(source, source.keys[int(np.argmax(source.lengths))]) for source in inputs])
    return all(same(facts[0], found[key][0]) for key, facts in again.items())


def _doubt(a: _Input, b: _Input) -> str | None:
    """Return why the rows of two inputs may not belong together, or None if they do."""
    indexed = a.index is not None and b.index is not None
    if a.index and b.index and a.index.unordered == b.index.unordered:
        if a.index.ordered != b.index.ordered:
            return "have the same index in different orders"
        if a.index.unique and a.index.telling:
            return None
    apart = {kind for _, kind in a.steps.items() ^ b.steps.items()}
    alike = a.sources == b.sources and list(a.lengths) == list(b.lengths) and "timed" not in apart
    if not apart or (alike and (a.index == b.index if indexed else a.steps and b.steps)):
        return None
    return "do not come from the same run of a Dask shuffle, groupby, merge or sample, whose order of rows can vary"


def _held(name: str, value: Any) -> _Input:
    """Describe an input that is already in memory."""
    index = labels(value, 0) if is_frame(value) else None
    return _Input(name, index=None if index is None else _Index.of(index))


def _values(block: tuple[Any, Any], length: int, name: str, place: tuple[str, int], expected: Array | None) -> Any:
    """Return a block's values, after checking that they are those that were measured."""
    if block[0].shape[0] != length:
        raise InputError(
            f"A block of {name} has {block[0].shape[0]:,} rows where it had {length:,}: its files were rewritten, or "
            "it is computed with random numbers. Call persist() on it, or save it and pass the saved copy."
        )
    return unchanged(block[0], name, place, expected)


def _array(source: _Input, graph: Graph) -> Any:
    """Return an input as a Dask array without empty blocks, each of which is checked when it is read."""
    import dask.array as da

    task_name = graphs.unique_name(source.name)
    rest = source.outline.shape[1:]
    kept = np.flatnonzero(source.lengths).tolist() or [0]
    tasks = {}
    for position, number in enumerate(kept):
        expected = source.signatures[number] if source.signatures else None
        check = partial(
            _values, length=source.lengths[number], name=source.name, place=(task_name, number), expected=expected
        )
        tasks[(task_name, position, *(0 for _ in rest))] = (check, source.keys[number])
    chunks = (tuple(source.lengths[number] for number in kept), *((size,) for size in rest))
    return da.Array(graphs.culled(graph | tasks, list(tasks)), task_name, chunks, meta=source.outline)


def aligned(
    given: Mapping[str, Any], converts: Mapping[str, Convert], threads: int | None = None, limit: float = np.inf
) -> dict[str, Any]:
    """Return the inputs, with each Dask frame or array as a Dask array of known blocks. The first is X.

    Frames and arrays of unknown length are read once here, ``threads`` blocks of at most ``limit`` bytes at a time.
    """
    given = dict(given)
    if not any(map(is_dask, given.values())):
        return given
    graph: Graph = {}
    converts = {
        name: partial(_within_limit, convert=convert, name=name, limit=limit) for name, convert in converts.items()
    }
    with graphs.repeatable_shuffles():
        lazy = _from_frames({name: value for name, value in given.items() if is_dask_frame(value)}, converts, graph)
    lazy += [_from_array(name, v, graph) for name, v in given.items() if is_dask(v) and not is_dask_frame(v)]

    def compute_once(inputs: Sequence[_Input]) -> None:
        graph.update(graphs.computed_once(graph, [key for source in inputs for key in source.keys], threads))

    if costly := [source for source in lazy if graphs.entangled(graph, source.keys)]:
        compute_once(costly)
    unknown = [source for source in lazy if np.isnan(source.lengths).any()]
    if unknown and not _measure(unknown, graph, threads, limit):
        compute_once(lazy)
        _measure(unknown, graph, threads, limit)
    known = {source.name: source for source in lazy}
    first, *others = (known.get(name) or _held(name, v) for name, v in given.items() if not _is_constant(v))
    for other in others:
        if not (first.keys or other.keys):
            continue
        if doubt := _doubt(first, other):
            raise InputError(
                f"{first.name} and {other.name} {doubt}, so their rows cannot be paired. Pass columns of one Dask "
                "frame, as in fit(frame[features], frame['y']), or call persist() on the frame before selecting them."
            )
    return given | {source.name: _array(source, graph) for source in lazy}


def _is_constant(value: Any) -> bool:
    return value is None or np.isscalar(value)
