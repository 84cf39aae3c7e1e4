"""Progress as log records, and the account of where the time went."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_log = logging.getLogger("krr_dask")
_UPDATE_SECONDS = 1.0


def duration_text(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def paced(count: int, things: str) -> Iterator[int]:
    """Yield ``range(count)`` for like pieces of work, and log the time left. Very quick pieces are not counted."""
    spent = list[float]()
    for number in range(count):
        started = time.monotonic()
        yield number
        seconds = time.monotonic() - started
        if seconds > _UPDATE_SECONDS / 4 and number + 1 < count:
            spent.append(seconds)
            left = duration_text(sum(spent) / len(spent) * (count - number - 1))
            _log.info("Tried %d of %d %s; about %s left.", number + 1, count, things, left)


class Progress:
    """Times the stages of a call, and reports how far the current one is."""

    def __init__(self) -> None:
        #: Seconds by stage; a stage inside another is not counted twice.
        self.seconds: dict[str, float] = defaultdict(float)
        self.resumed_from = 0
        #: Shows updates in place of the log: their text, and the share that is done if it is known.
        self.bar: Callable[[str, float | None], None] | None = None
        #: Called whenever checkpoints have been written.
        self.on_checkpoint: Callable[[], None] | None = None
        self._stack: list[str] = []
        #: When the call began, on the monotonic clock.
        self.began = time.monotonic()
        self._switched = self._shown = self.began
        self._first: tuple[float, float] | None = None

    def _charge(self) -> None:
        now = time.monotonic()
        if self._stack:
            self.seconds[self._stack[-1]] += now - self._switched
        self._switched = now
        self._first = None

    def seconds_so_far(self) -> dict[str, float]:
        """Return the seconds by stage, with those of the stage that is under way."""
        seconds = self.seconds.copy()
        if self._stack:
            seconds[self._stack[-1]] += time.monotonic() - self._switched
        return dict(seconds)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._charge()
        self._stack.append(name)
        if self.bar:  # a factorisation has no updates of its own
            self.update("begun")
        try:
            yield
        finally:
            self._charge()
            self._stack.pop()

    def resumed(self, position: int, unit: str) -> None:
        if position:
            self.resumed_from = position
            _log.info("Resuming %s from %s %d.", self._stack[-1] if self._stack else "the work", unit, position)

    def update(self, detail: str, fraction: float | None = None) -> None:
        """Say how far the current stage is. The time left follows from its pace since the first update."""
        now = time.monotonic()
        if fraction is not None:
            self._first = self._first or (now, fraction)
            if self._first[1] < fraction < 1:
                pace = (now - self._first[0]) / (fraction - self._first[1])
                detail += f", about {duration_text(pace * (1 - fraction))} left"
        if now - self._shown >= _UPDATE_SECONDS:
            self._shown = now
            stage = self._stack[-1] if self._stack else "working"
            if self.bar:
                self.bar(f"{stage}: {detail}", fraction)
            else:
                _log.info("%s: %s", stage, detail, extra={"transient": True})


@contextmanager
def shown(verbose: bool) -> Iterator[None]:
    """Send the package's log to standard error while ``verbose``, unless someone already listens to it."""
    if not verbose or _log.handlers:
        yield
        return
    handler = logging.StreamHandler()
    level = _log.level
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    try:
        yield
    finally:
        _log.removeHandler(handler)
        _log.setLevel(level)
