"""Something costly that each process makes for itself, when a task first needs it."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class MadeOnce(Generic[Value]):
    """A cache of one value that threads share. It is pickled empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made = dict[bytes, Value]()

    def get(self, make: Callable[[], Value], key: bytes = b"") -> Value:
        """Return the value, making it first if there is none, or if it was made under another key."""
        with self._lock:
            if key not in self._made:
                self._made.clear()
                self._made[key] = make()
            return self._made[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()
