"""One run at a time in a folder, on any storage: a lease that its holder keeps renewing.

Leases are numbered files, made with an exclusive create, so only one of two rivals can take the next.
A lease is dead if its process is gone from this host, or if it stands unchanged while a rival watches.
No clocks are compared between hosts.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Self

import psutil

from krr_dask._data.location import Location
from krr_dask.errors import InputError, StorageError

RENEW_SECONDS = 2.0
EXPIRY_SECONDS = 30.0
PREFIX = ".lease-"
_log = logging.getLogger("krr_dask")


def _host() -> str:
    """Containers may share a host name without sharing process numbers."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _alive(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Lease:
    def __init__(self, folder: Location) -> None:
        self._folder, self._stop = folder, threading.Event()
        self._holder = {"host": _host(), "pid": os.getpid(), "started": psutil.Process().create_time()}

    def _existing(self) -> list[str]:
        return [name for name in self._folder.names() if name.startswith(PREFIX)]

    def _content(self) -> bytes:
        return json.dumps(self._holder | {"beat": uuid.uuid4().hex}).encode()

    def _busy(self, holder: dict) -> InputError:
        who = f" (process {holder['pid']} on {holder['host'].split()[0]})" if holder else ""
        return InputError(f"Another run{who} is working in {self._folder}. Wait for it, or stop it first.")

    def _outlive(self, file: Location) -> None:
        """Return once the holder of this lease is known to be gone."""
        with suppress(FileNotFoundError):
            first, holder = file.read(), {}
            with suppress(ValueError):  # a rival may have died while it wrote
                holder = json.loads(first)
            if holder.get("host") == self._holder["host"]:
                if _alive(holder["pid"], holder["started"]):
                    raise self._busy(holder)
                return
            _log.info(
                "%s is leased from another host; watching for up to %g s whether that run lives.",
                self._folder,
                EXPIRY_SECONDS,
            )
            deadline = time.monotonic() + EXPIRY_SECONDS
            while time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 4)
                if file.read() != first:
                    raise self._busy(holder)

    def __enter__(self) -> Self:
        try:
            self._folder.make_folder()
            earlier = self._existing()
            if earlier:
                self._outlive(self._folder / earlier[-1])
            self._file = self._folder / f"{PREFIX}{int(earlier[-1].removeprefix(PREFIX)) + 1 if earlier else 1:06d}"
            try:
                with self._file.fs.open(self._file.url, "xb") as file:
                    file.write(self._content())
            except FileExistsError:
                raise self._busy({}) from None
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise InputError(f"Cannot write to {self._folder}: {error}. Choose another output.") from error
        for name in earlier:
            (self._folder / name).remove()
        self._thread = threading.Thread(target=self._renew, name="krr-dask-lease", daemon=True)
        self._thread.start()
        return self

    def _held(self) -> bool:
        return self._existing()[-1:] == [self._file.name]

    def _renew(self) -> None:
        while not self._stop.wait(RENEW_SECONDS):
            with suppress(Exception):  # the storage may come back; ``confirm`` is what guards the results
                if self._held():
                    self._file.write(self._content())

    def confirm(self) -> None:
        if not self._held():
            raise StorageError(
                f"This run stalled, and another has taken over {self._folder}. Its results were not written."
            )

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        with suppress(OSError):
            if self._held():
                self._file.remove()
            if self._folder.local:
                os.rmdir(self._folder.url)  # succeeds only if a refused job left it empty
