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


def put(model: Model, factor: Any, budget: Budget) -> None:
    """Keep the model's factor if it is under the cap, and drop the oldest of the others that no longer fit."""
    room = min(_MOST_BYTES, _SHARE * budget.limit) - factor.nbytes
    if room < 0:
        return
    key = id(model.coefficients)
    with _lock:
        for other_key, other in reversed(_kept.copy().items()):
            room -= other.nbytes
            if room < 0:
                _kept.pop(other_key, None)
        _kept[key] = factor
    weakref.finalize(model.coefficients, _kept.pop, key, None)


def pop(model: Model) -> Any:
    """Remove the model's factor from the cache and return it, or return None if there is none."""
    with _lock:
        return _kept.pop(id(model.coefficients), None)
