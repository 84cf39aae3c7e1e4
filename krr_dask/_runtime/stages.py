"""Checkpointed stages whose states are typed records."""

from collections.abc import Callable
from typing import Generic, TypeVar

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


class CheckpointedLoop(Generic[Kept]):
    """The checkpoints of an iteration whose state after each step is a record."""

    def __init__(self, context: Context, name: str, kind: type[Kept], unit: str = "iteration") -> None:
        self._context = context
        self._name = name
        self._kind = kind
        self._unit = unit

    def saved(self) -> Kept | None:
        """Return the last recorded state, or None if there is none."""
        return resumed(self._context, self._name, self._kind)

    def resume(self, start: Callable[[], Kept], steps_taken: Callable[[Kept], int]) -> Kept:
        """Return the last recorded state, and log how far that had come. Without one, return ``start()``."""
        state = self.saved()
        if state is None:
            return start()
        self._context.progress.resumed(steps_taken(state), self._unit)
        return state

    def record(self, state: Kept, detail: str | None = None, share: float | None = None, inner: str = "") -> None:
        """Record the state after a step, drop the step's ``inner`` checkpoints, and report the progress."""
        context = self._context
        context.record(self._name, state.to_state())
        if inner:
            context.journal.discard(context.scope + inner)
        if detail:
            context.progress.update(detail, share)
