"""Whether a fit starts from an earlier model's kernel."""

import logging

from krr_dask._tuning.learned.earlier import WarmStart
from krr_dask._tuning.learned.effort import Effort
from krr_dask._tuning.learned.variational import PROFILES
from krr_dask._tuning.outcome import warn
from krr_dask._types import Array

_log = logging.getLogger("krr_dask")


def usable(start: WarmStart | None, X: Array, effort: Effort, is_small: bool) -> WarmStart | None:
    """Return the start if it suits rows like X, and otherwise warn and return None."""
    if start is None:
        return None
    obstacle = start.obstacle(X, PROFILES if is_small else [form.kernel for form in effort.forms])
    if obstacle is not None:
        warn(f"The kernel is learned afresh, and not from the earlier one, because {obstacle}.")
        return None
    _log.info("Starting from the earlier kernel.")
    return start
