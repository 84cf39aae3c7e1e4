"""Checkpointed stages whose states are typed records."""

from collections.abc import Callable
from typing import TypeVar

from krr_dask._records import Record
from krr_dask._runtime.context import Context

Kept = TypeVar("Kept", bound=Record)


def resumed(context: Context, name: str, kind: type[Kept]) -> Kept | None:
    """Return the last recorded state of a stage, or None if it has none."""
    state = context.load(name)
    return None if state is None else kind.from_state(state)


def once(context: Context, name: str, kind: type[Kept], work: Callable[[Context], Kept]) -> Kept:
    """Return the result of a stage, from its checkpoint if it finished before."""
    return kind.from_state(context.once(name, lambda inner: work(inner).to_state()))
