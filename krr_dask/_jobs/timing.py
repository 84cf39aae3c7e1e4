"""A job's time over all of its runs. A run that is killed counts up to its last checkpoint."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from krr_dask._data.location import Location
from krr_dask._formats.json_record import JsonRecord
from krr_dask._runtime.progress import Progress


class Times(JsonRecord):
    """A job's runs and seconds so far. The fields are the stored keys, here and in metrics.json."""

    runs: int = 0
    fit_seconds: float = 0.0
    total_seconds: float = 0.0
    stage_seconds: dict[str, float] = {}


class Stopwatch:
    """Adds this run's time to that of earlier ones, and saves the sum with every checkpoint."""

    def __init__(self, file: Location, progress: Progress) -> None:
        self._file = file
        self._progress = progress
        self._earlier = Times()
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):  # no result depends on it
            self._earlier = Times.model_validate_json(file.read())
        self._started = time.monotonic()
        self._fit_started: float | None = None
        self._fit_ended: float | None = None
        progress.on_checkpoint = self._save

    @contextmanager
    def fitting(self) -> Iterator[None]:
        self._fit_started = time.monotonic()
        try:
            yield
        finally:
            self._fit_ended = time.monotonic()

    def times(self) -> Times:
        now = time.monotonic()
        earlier = self._earlier
        fitting = 0.0 if self._fit_started is None else (self._fit_ended or now) - self._fit_started
        stages = Counter(earlier.stage_seconds)
        stages.update(self._progress.seconds_so_far())
        return Times(
            runs=earlier.runs + 1,
            fit_seconds=earlier.fit_seconds + fitting,
            total_seconds=earlier.total_seconds + now - self._started,
            stage_seconds=dict(stages),
        )

    def _save(self) -> None:
        self._file.write(self.times().model_dump_json().encode())

    def discard(self) -> None:
        """Forget the times of a finished job, so that doing it again starts from zero."""
        self._file.remove()
