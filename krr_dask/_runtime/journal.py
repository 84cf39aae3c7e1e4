"""Checkpoints: the latest state of each named stage, written together every few seconds."""

import logging
import time
from collections.abc import Callable

from krr_dask._data.location import Location
from krr_dask._types import State
from krr_dask.errors import StorageError

FORMAT = 1
_log = logging.getLogger("krr_dask")


class Journal:
    """A folder of checkpoints. Each stage keeps two generations, so a damaged one falls back to the one before.

    Recorded states must not be changed afterwards: they are written later, perhaps by an interrupt.
    """

    def __init__(self, folder: Location | None, on_flush: Callable[[], None] | None = None) -> None:
        self._folder, self._on_flush = folder, on_flush
        self._pending: dict[str, State] = {}
        self._generations: dict[str, list[int]] = {}
        self._due = time.monotonic() + 1
        self.seconds = 0.0
        for file in folder.names() if folder else []:
            name, _, generation = file.removesuffix(f".v{FORMAT}.npz").rpartition("@")
            if generation.isdigit():
                self._generations.setdefault(name, []).append(int(generation))

    @property
    def lasting(self) -> bool:
        return self._folder is not None

    def _file(self, name: str, generation: int) -> Location:
        assert self._folder is not None
        return self._folder / f"{name}@{generation:08d}.v{FORMAT}.npz"

    def load(self, name: str) -> State | None:
        """Return a stage's newest readable state in storage, or None."""
        for generation in reversed(self._generations.get(name, [])):
            try:
                return self._file(name, generation).read_arrays()
            except StorageError:
                _log.warning(
                    "The checkpoint %s is damaged; going back to the one before.", self._file(name, generation)
                )
        return None

    def record(self, name: str, state: State) -> None:
        """Note a stage's state. It is written with the others when a flush is due."""
        if self._folder is not None:
            self._pending[name] = state
            if time.monotonic() >= self._due:
                self.flush()

    def discard(self, prefix: str) -> None:
        """Forget the stages inside a finished one. Its own state goes to storage before theirs is removed."""
        self.forget(lambda name: name.startswith(prefix))

    def forget(self, chosen: Callable[[str], object]) -> bool:
        """Remove the stages whose names are ``chosen``, and tell whether any of them was in storage."""
        self._pending = {name: state for name, state in self._pending.items() if not chosen(name)}
        if stored := [name for name in self._generations if chosen(name)]:
            self.flush()
            for name in stored:
                for generation in self._generations.pop(name):
                    self._file(name, generation).remove()
        return bool(stored)

    def flush(self) -> None:
        started = time.monotonic()
        for name in list(self._pending):
            kept = self._generations.setdefault(name, [])
            generation = max(kept, default=0) + 1
            self._file(name, generation).write_arrays(self._pending[name])
            kept.append(generation)
            del self._pending[name]
            while len(kept) > 2:
                self._file(name, kept.pop(0)).remove()
        if self._on_flush is not None:
            self._on_flush()
        cost = time.monotonic() - started
        self.seconds += cost
        # Every second while that is nearly free, every eight at most, and never above 4% of the time.
        self._due = time.monotonic() + max(min(max(1, 60 * cost), 8), 25 * cost)
