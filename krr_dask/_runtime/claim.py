"""One writer at a time in a folder, on any storage.

A writer puts down a file of its own and then looks for others', so of two rivals at least one sees the other.
A claim is dead if its process is gone from this host, or if its file stands unchanged while a rival watches.
No clocks are compared between hosts.
"""

import json
import logging
import os
import re
import secrets
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import psutil

from krr_dask._data.location import Location
from krr_dask.errors import InputError, StorageError

RENEW_SECONDS = 2.0
EXPIRY_SECONDS = 30.0
_ATTEMPTS = 20
_log = logging.getLogger("krr_dask")
#: The claims of this process. A file of its own that is not among them could not be removed at the time.
_held_here: set[str] = set()


class BusyError(InputError):
    """Another run holds the lease on a folder."""


def this_host() -> str:
    """Return a name for this host and its process namespace, which containers of one host name may not share."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _alive(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _pause() -> None:
    """Sleep for a random moment. Rivals must not keep in step, though their programs may seed ``random`` alike."""
    time.sleep(0.02 + secrets.randbelow(200) / 1000)


@dataclass
class Claim:
    """A lease on a folder, held inside a ``with`` block and renewed by a thread."""

    folder: Location
    #: Whether to wait for a live rival, where otherwise it is an error.
    wait: bool = False
    host: str = field(default_factory=this_host)
    renew_seconds: float = RENEW_SECONDS
    expiry_seconds: float = EXPIRY_SECONDS

    def _existing(self) -> list[str]:
        return [name for name in self.folder.names() if re.fullmatch(r"\.lease-\d{6,}", name)]

    def _write_heartbeat(self) -> None:
        holder = {"host": self.host, "pid": os.getpid(), "started": psutil.Process().create_time()}
        self._file.write(json.dumps(holder | {"beat": secrets.token_hex()}).encode())

    def _busy(self, holder: dict) -> BusyError:
        who = f" (process {holder['pid']} on {holder['host'].split()[0]})" if holder else ""
        return BusyError(f"Another run{who} is working in {self.folder}. Wait for it, or stop it first.")

    def _require_dead(self, file: Location) -> None:
        """Return once the holder of this lease is known to be gone, or raise ``BusyError`` if it lives."""
        try:
            first = file.read()
            holder = json.loads(first)
        except (FileNotFoundError, ValueError):  # given up, or emptied by a full disk or a power cut
            return
        if holder["host"] == self.host:
            if holder["pid"] == os.getpid():
                lives = file.name in _held_here
            else:
                lives = _alive(holder["pid"], holder["started"])
            if lives:
                raise self._busy(holder)
            return
        _log.info(
            "%s is leased from another host; watching for up to %g s whether that run lives.",
            self.folder,
            self.expiry_seconds,
        )
        deadline = time.monotonic() + self.expiry_seconds
        with suppress(FileNotFoundError):
            while time.monotonic() < deadline:
                time.sleep(self.renew_seconds / 4)
                if file.read() != first:
                    raise self._busy(holder)

    def _take(self) -> None:
        """Write this lease, and keep it if no other has appeared meanwhile. Otherwise withdraw it, and try again."""
        for attempt in range(1, _ATTEMPTS + 1):
            dead = self._existing()
            for name in dead:
                self._require_dead(self.folder / name)
            try:
                self._write_heartbeat()
            except (FileNotFoundError, FileExistsError):  # a rival removes the empty folder as it leaves
                if attempt == _ATTEMPTS:
                    raise
                continue
            if set(self._existing()) - set(dead) == {self._file.name}:
                for name in self.folder.names():
                    # A dead lease goes with any renewal of it that a kill cut short.
                    if any(name == old or name.startswith(f".{old}.") for old in dead):
                        (self.folder / name).remove()
                return
            self._file.remove()
            _pause()
        raise self._busy({})

    def _take_in_turn(self) -> None:
        warn_at = time.monotonic() + 5
        while True:
            try:
                return self._take()
            except BusyError as error:
                if not self.wait:
                    raise
                if time.monotonic() > warn_at:
                    _log.warning("%s Waiting for it.", str(error).partition(" Wait ")[0])
                    warn_at = float("inf")
            _pause()

    def __enter__(self) -> Self:
        self._file = self.folder / f".lease-{secrets.randbelow(10**18):018d}"
        self._stop = threading.Event()
        _held_here.add(self._file.name)
        try:
            self._take_in_turn()
        except BaseException:
            self._give_up()
            raise
        self._thread = threading.Thread(target=self._renew, name="krr-dask-lease", daemon=True)
        self._thread.start()
        return self

    def _renew(self) -> None:
        while not self._stop.wait(self.renew_seconds):
            with suppress(Exception):  # the storage may come back; ``confirm`` is what guards the results
                if self._file.exists():
                    self._write_heartbeat()

    def confirm(self) -> None:
        """Raise ``StorageError`` unless this is still the folder's only lease."""
        for _ in range(_ATTEMPTS):  # a rival's file may show for a moment before it gives way
            existing = self._existing()
            if existing == [self._file.name]:
                return
            if self._file.name not in existing:
                break
            _pause()
        raise StorageError(f"This run stalled, and another has taken over {self.folder}. Its results were not written.")

    def clear(self) -> None:
        """Empty a folder that is wholly ours, but for the claims on it, unless a rival has taken it over."""
        if self.folder.is_link():
            self.folder.remove()
        elif self._file.exists():
            for name in self.folder.names():
                if ".lease-" not in name:
                    (self.folder / name).remove()

    def _give_up(self) -> None:
        _held_here.discard(self._file.name)
        with suppress(OSError):
            self._file.remove()

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self._give_up()
