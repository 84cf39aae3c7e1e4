"""What surrounds every command: progress on standard error, signals, and errors as one message."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import typer

#: After a signal, the time allowed for saving and closing. The last checkpoint is whole either way.
_GRACE_SECONDS = 8.0
_LINE_SECONDS = 2.0


class _Stopped(BaseException):
    """Raised in the main thread by SIGINT or SIGTERM. It is no ``Exception``, so that no handler swallows it."""


def _write(stream: TextIO, text: str) -> None:
    """Write and flush. A reader that leaves early, as ``head`` does, changes neither the work nor the exit status."""
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(*lines: str) -> None:
    _write(sys.stdout, "".join(f"{line}\n" for line in lines))


class _Handler(logging.Handler):
    """On a terminal, progress rewrites one line. Elsewhere it is plain lines, ever rarer as a job goes on."""

    def __init__(self) -> None:
        super().__init__()
        self._started = time.monotonic()
        self._printed = 0.0
        self._open = False

    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        text = prefix + self.format(record)
        transient = getattr(record, "transient", False)
        now = time.monotonic()
        self.clear()
        if transient and sys.stderr.isatty():
            _write(sys.stderr, text[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1])
            self._open = True
        elif not transient or now - self._printed >= min(60, max(_LINE_SECONDS, (now - self._started) / 30)):
            _write(sys.stderr, text + "\n")
            self._printed = now if transient else self._printed

    def clear(self) -> None:
        if self._open:
            _write(sys.stderr, "\r\x1b[K")
            self._open = False


@contextmanager
def session(debug: bool) -> Iterator[None]:
    """Run a command with its log on standard error, and turn errors and signals into exit statuses."""
    log = logging.getLogger("krr_dask")
    handler = _Handler()
    received: list[int] = []

    def stop(number: int, _: Any) -> None:
        if received:
            os._exit(128 + number)
        received.append(number)
        timer = threading.Timer(_GRACE_SECONDS, os._exit, [128 + number])
        timer.daemon = True
        timer.start()
        raise _Stopped

    earlier = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if debug else logging.INFO)
    if not debug:  # Dask's troubles reach the user as our messages, not as its tracebacks
        os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "critical")
    try:
        from krr_dask._jobs.outcome import failure, noted

        try:
            with noted():
                yield
        except Exception as error:
            status, message = failure(error)
            if not received:
                log.error("%s", message)
                raise typer.Exit(status) from None
    except _Stopped:
        pass
    finally:
        handler.clear()
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        for number, action in earlier.items():
            signal.signal(number, action)
    if received:
        _write(sys.stderr, "Stopped. Run the same command again to go on from the last checkpoint.\n")
        raise typer.Exit(128 + received[0])
