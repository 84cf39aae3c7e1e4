"""Keys of a job that can be given to no effect. Those under ``model`` are judged with the solver."""

import re
import warnings

from krr_dask._jobs.config.job import Job
from krr_dask._loss_traits import LOSSES
from krr_dask._settings import Checked
from krr_dask.errors import SettingWarning


def _is_set(section: Checked | None, key: str) -> bool:
    """Return whether a key has a value other than None and its default."""
    return section is not None and getattr(section, key) not in (None, type(section).model_fields[key].default)


def warn_of_idle_keys(job: Job, reads_text: bool) -> None:
    """Warn of each key that is set but has no effect in this job."""
    keys = job.keys
    data = job.keys.data
    cluster = job.keys.cluster
    idle: dict[str, str] = {}
    if _is_set(keys, "interval") and not (data.test or data.test_fraction or job.settings.family.learned):
        idle["interval"] = "without test rows. Set data.test_fraction"
    elif _is_set(keys, "interval") and (job.settings.classifies or not job.settings.loss_traits.central):
        losses = ", ".join(name for name, traits in LOSSES.items() if traits.regresses and traits.central)
        idle["interval"] = f"except in regression with the losses {losses}"
    if data.split_by[0] == "time" and not data.test_fraction and job.search is None:
        idle["data.split"] = "when no rows are held out. Set data.test_fraction"
    for key in ("encoding", "delimiter"):
        if _is_set(data, key) and not reads_text:
            idle[f"data.{key}"] = "on files that are not text"
    if cluster and cluster.options and not cluster.manager:
        idle["cluster.options"] = "without cluster.class"
    if re.search(r"\{.*\}", keys.output):
        message = f"The output {keys.output} keeps its braces, since only {{date}} and {{yesterday}} stand for days."
        warnings.warn(message, SettingWarning, stacklevel=2)
    for key, why in idle.items():
        warnings.warn(f"{key} has no effect {why}; or leave it out.", SettingWarning, stacklevel=2)
