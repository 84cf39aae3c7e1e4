"""Factorisations that outlive their fits, so that adding rows is cheap. They are never saved or pickled.

Each goes with its model, and the oldest go first once all together pass a cap.
"""

import threading
import weakref
from typing import Any

from krr_dask._model.model import Model
from krr_dask._runtime.budget import Budget

_MOST_BYTES, _SHARE = 2e9, 0.25
_lock, _kept = threading.RLock(), dict[int, Any]()


def put(model: Model, cached_factor: Any, budget: Budget) -> None:
    room = min(_MOST_BYTES, _SHARE * budget.limit) - cached_factor.nbytes
    if room >= 0:
        with _lock:
            for key, own in reversed(_kept.copy().items()):
                if (room := room - own.nbytes) < 0:
                    _kept.pop(key, None)
            _kept[key := id(model.coefficients)] = cached_factor
        weakref.finalize(model.coefficients, _kept.pop, key, None)


def pop(model: Model) -> Any:
    """None if it has none. It then has none."""
    with _lock:
        return _kept.pop(id(model.coefficients), None)
