"""How a job ended, and what it had to say on the way."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from krr_dask._data.location import Location
from krr_dask._runtime.context import explained
from krr_dask.errors import InputError, KrrDaskError

if TYPE_CHECKING:
    from krr_dask._jobs.report.summary import JobSummary

_log = logging.getLogger("krr_dask")


@dataclass(frozen=True)
class Outcome:
    """A job's exit status and one-line summary, with its output and metrics if it finished."""

    name: str
    status: int
    summary: str
    output: Location | None = None
    metrics: "JobSummary | None" = None


@contextmanager
def noted() -> Iterator[list[str]]:
    """Log each distinct warning as one plain line, and gather them."""
    notes: list[str] = []

    def show(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        if not issubclass(category, DeprecationWarning | FutureWarning | ResourceWarning) and str(message) not in notes:
            notes.append(str(message))
            _log.warning("%s", message)

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        yield notes


def failure(error: Exception) -> tuple[int, str]:
    """Return the exit status and the message for an error."""
    _log.debug("The error came from here:", exc_info=error)
    if isinstance(error, KrrDaskError):
        status = 2 if isinstance(error, InputError) else 1
        return status, str(error)
    message = explained(error) if isinstance(error, OSError) else None
    if message:
        return 1, message
    if isinstance(error, OSError) and error.filename:
        return (
            1,
            f"Cannot use {error.filename}: {error.strerror}. Check the path and its permissions, or choose another.",
        )
    return 1, f"{type(error).__name__}: {error} (run with --debug to see where)."
