"""A finished fit in a job's work folder, so that a job that stops later does no part of the fit again."""

import json
import logging
import warnings
from dataclasses import dataclass
from typing import Any

from krr_dask._model.model import Model
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import resumed
from krr_dask._storage.model_reading import open_model
from krr_dask._storage.model_store import save_model
from krr_dask.errors import InputError, StorageError

_log = logging.getLogger("krr_dask")
_CHECKPOINT, _FOLDER = "fitted", "fitted.zarr"


@dataclass(frozen=True)
class _Fitted(Record):
    #: The fit's warnings, as a JSON list.
    notes: str = stored("notes")


def keep_fit(context: Context, model: Model, interface: dict[str, Any], notes: list[str]) -> None:
    """Save the model, and the warnings that its fit gave."""
    with context.progress.stage("writing"):
        (context.scratch / _FOLDER).remove()
        save_model(context.scratch / _FOLDER, model, interface, context.runner)
        context.record(_CHECKPOINT, _Fitted(json.dumps(notes)).to_state())
        context.journal.flush()


def kept_fit(context: Context) -> Model | None:
    """Return the model that an earlier run kept, after giving its warnings again; or None if there is none."""
    fitted = resumed(context, _CHECKPOINT, _Fitted)
    if fitted is None:
        return None
    try:
        # The job file has already had any class of the user's imported.
        model, _ = open_model(context.scratch / _FOLDER, trust=True, hold=context.budget.driver / 4)
    except (InputError, StorageError):
        _log.warning("The fitted model in %s is damaged; going back to the fit's checkpoints.", context.scratch)
        return None
    _log.info("Resuming after the fit, which an earlier run finished.")
    context.progress.resumed_from = max(model.facts.iterations, 1)
    for message in json.loads(fitted.notes):
        warnings.warn(message, stacklevel=2)
    return model
