"""The model whose kernel a job starts from."""

import fnmatch
import glob
import logging
from dataclasses import dataclass

from dask.utils import natural_sort_key

from krr_dask._data.location import Location
from krr_dask._jobs.config.job import Job
from krr_dask._model.model import Model
from krr_dask._storage.model_reading import open_model
from krr_dask._tables.coding import Coding
from krr_dask._tables.file import note
from krr_dask._tuning.learned.earlier import WarmStart
from krr_dask.errors import InputError

_log = logging.getLogger("krr_dask")


@dataclass(frozen=True)
class EarlierModel:
    model: Model
    coding: Coding | None

    def start(self, coding: Coding) -> WarmStart:
        """Return the start for rows of this coding."""
        return WarmStart.of(self.model, self.coding, coding, len(coding.one_hot()))


def _model_in(folder: Location) -> Location:
    """Return the model in a job's output folder, or else the folder itself."""
    return folder / "model.zarr" if (folder / "model.zarr").exists() else folder


def _last_match(job: Job, pattern: Location) -> Location | None:
    """Return the last model in the order of the names, before the job's own if that will match too."""
    paths = pattern.fs.glob(pattern.url)
    folders = [job.location(path if pattern.local else pattern.fs.unstrip_protocol(path)) for path in paths]
    models = [model for model in map(_model_in, folders) if (model / "zarr.json").exists()]
    own = job.output / "model.zarr"
    if any(fnmatch.fnmatchcase(location.url, pattern.url) for location in (job.output, own)):
        models = [model for model in models if natural_sort_key(model.url) < natural_sort_key(own.url)]
    return max(models, key=lambda model: natural_sort_key(model.url), default=None)


def earlier_model(job: Job) -> EarlierModel | None:
    """Open the model that ``kernel: {from: ...}`` names, without its rows. A pattern may match none."""
    if job.kernel_from is None:
        return None
    given = job.location(job.kernel_from)
    is_pattern = glob.has_magic(given.url) and not given.exists()
    location = _last_match(job, given) if is_pattern else _model_in(given)
    if location is None:
        note(f"No earlier model matches {given}, so the kernel is learned afresh.")
        return None
    if not location.exists():
        raise InputError(
            f"There is no model at {location} to start from. For a first run, name it with a pattern such as "
            "runs/*/model.zarr, which may match nothing; or use kernel: learned."
        )
    model, manifest = open_model(location, trust=False, hold=0, posterior=False)
    if not WarmStart.is_in(model):
        raise InputError(f"The model at {location} has no learned kernel to start from. Use kernel: learned.")
    _log.info("The earlier model is %s.", location)
    coding = manifest.interface.coding
    return EarlierModel(model, None if coding is None else Coding.from_json(coding))
