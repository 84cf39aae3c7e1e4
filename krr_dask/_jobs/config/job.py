"""From a job file to checked jobs: overrides, sweeps, defaults and absolute paths."""

import copy
import datetime
import itertools
import math
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from krr_dask._data.checks import nearest
from krr_dask._data.location import Location
from krr_dask._jobs.config import document
from krr_dask._jobs.config.schema import SECTIONS, JobKeys, keys_of
from krr_dask._loss_traits import loss_traits
from krr_dask._runtime.budget import parse_memory
from krr_dask._runtime.context import digest
from krr_dask._settings import Checked, Search, Settings, learned_defaults, problems
from krr_dask._solvers.choice import require_known_solver
from krr_dask._specs import build, describe
from krr_dask.errors import InputError
from krr_dask.kernels._composed import terms
from krr_dask.kernels._named import family

MOST_SWEPT = 1000
#: Setting one of these on the command line replaces the other way of saying it.
_RIVALS = {"model.alpha": "lam", "model.lam": "alpha", "model.gamma": "length_scale", "model.length_scale": "gamma"}


@dataclass(frozen=True)
class Job:
    """One checked job: a file, or one point of its sweep."""

    name: str
    keys: JobKeys
    #: The model's settings and what to tune, with the defaults that depend on each other resolved.
    settings: Settings
    search: Search | None
    #: The path or pattern of a model from whose learned kernel to start.
    kernel_from: str | None = None

    def location(self, path: str) -> Location:
        return Location.of(path, self.keys.storage_options)

    @property
    def output(self) -> Location:
        return self.location(self.keys.output)

    @property
    def work(self) -> Location:
        given = self.settings.work_dir
        return self.output / "work" if given is None else given / f"job-{digest(self.keys.output)}"

    def text(self) -> str:
        """Return the job as YAML, with every default filled in and without its storage options."""
        keys = self.keys
        filled: dict[str, Any] = {"data": keys.data.model_dump(), "model": describe(dict(keys.model))}
        if self.kernel_from is not None:
            filled["model"]["kernel"] = {"from": self.kernel_from}
        filled["tune"] = keys.tune and keys.tune.model_dump()
        filled["cluster"] = keys.cluster and keys.cluster.model_dump(by_alias=True)
        return document.dump(filled | {"interval": keys.interval, "seed": keys.seed, "output": keys.output})


def _assign(data: dict[str, Any], key: str, value: Any, setter: str) -> None:
    """Set a dotted key, and make its sections if need be. ``setter`` is what an error blames."""
    *sections, last = key.split(".")
    for section in sections:
        if data.get(section) is None:
            data[section] = {}
        data = data[section]
        if not isinstance(data, dict):
            raise InputError(f"{setter} cannot set {key}, because {section} is not a section of keys.")
    data[last] = value


def _grid(sweep: Any, prefix: str = "") -> dict[str, list[Any]]:
    """Flatten a sweep into the list of values for each dotted key."""
    if not isinstance(sweep, dict) or not sweep:
        key = f"sweep.{prefix[:-1]}" if prefix else "sweep"
        raise InputError(f"{key} must give lists of values, such as sweep: {{model.alpha: [0.1, 1]}}.")
    grid: dict[str, list[Any]] = {}
    for key, values in sweep.items():
        grid |= {f"{prefix}{key}": values} if isinstance(values, list) and values else _grid(values, f"{prefix}{key}.")
    return grid


def _swept(data: dict[str, Any], fixed: set[str]) -> list[tuple[str, dict[str, Any]]]:
    """Return each point of the grid, with the name of its folder under the output. The ``fixed`` keys are not swept."""
    if (sweep := data.pop("sweep", None)) is None:
        return [("", data)]
    grid = {key: values for key, values in _grid(sweep).items() if key not in fixed}
    count = math.prod(map(len, grid.values()))
    if count > MOST_SWEPT:
        raise InputError(f"The sweep has {count:,} jobs, past the limit of {MOST_SWEPT:,}. Use fewer values, or tune:.")
    points: dict[str, dict[str, Any]] = {}
    for number, values in enumerate(itertools.product(*grid.values())):
        point = copy.deepcopy(data)
        for key, value in zip(grid, values, strict=True):
            _assign(point, key, copy.deepcopy(value), "The sweep")
        parts = (f"{key.rpartition('.')[2]}-{value}" for key, value in zip(grid, values, strict=True))
        name = re.sub(r"[^\w.+-]+", "_", "_".join(parts))[:100]
        points[f"{name}_{number}" if name in points else name] = point
    return list(points.items())


def _absolute(path: Any, folder: Path) -> Any:
    if not isinstance(path, str) or "://" in path:
        return path
    return os.path.normpath(folder / os.path.expanduser(path.replace("\\", "/")))


def _dated(value: Any, days: dict[str, str]) -> Any:
    """Return text, or a list of any depth, with the days in place of their names in braces."""
    if isinstance(value, list):
        return [_dated(item, days) for item in value]
    if isinstance(value, dict) and len(value) == 1 and None in value.values():  # what YAML makes of a bare {date}
        return days.get(next(iter(value)), value)
    if isinstance(value, str):
        return re.sub(r"\{(\w+)\}", lambda found: days.get(found[1], found[0]), value)
    return value


def _put_in_dates(data: dict[str, Any]) -> None:
    """Replace ``{date}`` and ``{yesterday}`` in the paths and the filter."""
    try:
        today = datetime.date.fromisoformat(str(data.get("date") or datetime.date.today()))
    except ValueError:
        raise InputError(f"date must be a day such as 2024-03-01; got {data['date']!r}.") from None
    days = {"date": str(today), "yesterday": str(today - datetime.timedelta(1))}
    model = data.get("model")
    kernel = model.get("kernel") if isinstance(model, dict) else None
    for section, keys in ((data, ["output"]), (data.get("data"), ["train", "test", "filter"]), (kernel, ["from"])):
        if isinstance(section, dict):
            section.update({key: _dated(section[key], days) for key in keys if key in section})


def _kernel_from(data: dict[str, Any], folder: Path) -> str | None:
    """Return the path in ``kernel: {from: MODEL}``, and leave the learned kernel in its place."""
    model = data.get("model")
    kernel = model.get("kernel") if isinstance(model, dict) else None
    if not (isinstance(model, dict) and isinstance(kernel, dict) and "from" in kernel):
        return None
    if len(kernel) > 1 or not isinstance(kernel["from"], str):
        raise InputError(f"kernel: {{from: MODEL}} takes the path of a model, and no other key; got {kernel!r}.")
    model["kernel"] = "learned"
    return _absolute(kernel["from"], folder)


def _filled(data: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make paths absolute, build objects from class specs, and add the defaults that are special to jobs."""
    model = data["model"] = {} if data.get("model") is None else data["model"]
    data["storage_options"] = data.get("storage_options") or {}
    sources = data.get("data")
    target = sources.get("target") if isinstance(sources, dict) else None
    for section, keys in (
        (data, ["output"]),
        (sources, ["train", "test", "test_target"]),
        (target, ["path"]),
        (model, ["tile_dir", "work_dir"]),
    ):
        if isinstance(section, dict):
            section.update({key: _absolute(section[key], folder) for key in keys if key in section})
    if isinstance(model, dict):
        for key in ("kernel", "loss"):
            if isinstance(model.get(key), dict):
                if str(folder) not in sys.path:  # so that a module beside the job file is found
                    sys.path.append(str(folder))
                model[key] = build(model[key], trust=True)
        centers = model.get("centers")
        if isinstance(centers, str) and centers.endswith(".npy"):
            try:
                model["centers"] = np.load(_absolute(centers, folder), allow_pickle=False)
            except (OSError, ValueError) as error:
                raise InputError(f"Cannot read model.centers: {error}.") from error
        if not loss_traits(model.get("loss")).regresses:
            model.setdefault("task", "classification")
        model.setdefault("loss", "logistic" if model.get("task") == "classification" else "squared")
        if family(model.get("kernel")).learned:
            model.update(learned_defaults(model.get("effort"), model["loss"]) | model)
            if isinstance(sources, dict):
                sources.setdefault("missing", "mean")
        model.setdefault(
            "standardize", any("length_scale" in family(term).takes for term in terms(model.get("kernel", "rbf")))
        )
    return data


@dataclass(frozen=True)
class _Origins:
    """Where each value of a job was written: on a line of its file, or after --set."""

    name: str
    lines: document.Lines
    overridden: list[str]

    def _with(self, keys: list[str]) -> str:
        """Return the job's name with these overrides. Their values may be secret, and are left out."""
        return f"{self.name} with " + " ".join(f"--set {key}" for key in keys) if keys else self.name

    def of(self, path: tuple[Any, ...]) -> str:
        """Return where the value at a path of keys was written."""
        dotted = ".".join(map(str, path))
        if covering := [key for key in self.overridden if f"{dotted}.".startswith(f"{key}.")]:
            return f"--set {covering[-1]}"
        if inside := [key for key in self.overridden if not path or key.startswith(f"{dotted}.")]:
            return self._with(inside)
        places: list[tuple[Any, ...]] = [("sweep", dotted)]
        if len(path) > 1:
            places.append(("sweep", *path))
        places += [path[:depth] for depth in range(len(path), 0, -1)]
        line = next((self.lines[place] for place in places if place in self.lines), None)
        return f"{self.name}, line {line}" if line else self.name

    def of_message(self, message: str) -> str:
        """Return the origin of a fault that names no one key: the job, with the overrides that it speaks of."""
        words = set(re.findall(r"\w+", message))
        return self._with([key for key in self.overridden if words.intersection(key.split("."))])


def _advice_for_unknown(key: str, section: type[Checked]) -> str:
    """Say where a misplaced key belongs, or which key a misspelt one resembles."""
    if key in keys_of(JobKeys):
        return "It belongs at the top level."
    for name, other in SECTIONS.items():
        if key in keys_of(other):
            return f"It belongs under {name}."
    choices = keys_of(section)
    if section is JobKeys:
        choices.append("sweep")
    return nearest(key, choices)


def _explained(error: ValidationError, origins: _Origins) -> InputError:
    """Turn pydantic's faults into one error that says where each is and how to mend it."""
    sentences = []
    for (path, sentence), fault in zip(problems(error), error.errors(), strict=True):
        if fault["type"] == "extra_forbidden":
            section = SECTIONS.get(str(path[0]), JobKeys) if len(path) > 1 else JobKeys
            advice = _advice_for_unknown(str(path[-1]), section)
            sentence = f"unknown key {'.'.join(map(str, path))}. {advice}"
        elif fault["type"] == "model_type":
            sentence = f"{path[0]} must be a section of keys; got {fault['input']!r:.60}."
        sentences.append((fault["type"] != "extra_forbidden", f"{origins.of(path)}: {sentence}"))
    # A misspelt key also makes the right one missing, which would only repeat it.
    unknown = [text for other, text in sentences if not other]
    return InputError("\n".join((unknown or [text for _, text in sentences])[:10]))


def _resolved(name: str, keys: JobKeys) -> Job:
    """Return the job, after settling the defaults that depend on each other, such as what is tuned."""
    settings = keys.model
    search = keys.tune
    options = keys.storage_options
    if settings.memory_limit is not None:
        parse_memory(settings.memory_limit)
    paths = {key: getattr(settings, key) for key in ("tile_dir", "work_dir")}
    changes = {key: Location.of(str(path), options) for key, path in paths.items() if path is not None}
    settings = settings.replace(
        **changes, random_state=keys.seed if settings.random_state is None else settings.random_state
    )
    untold = all(getattr(settings, key) is None for key in ("alpha", "lam", "gamma", "length_scale"))
    if search is None and (
        untold or settings.family.learned or isinstance(settings.length_scale, str) or settings.nu == "auto"
    ):
        search = Search()
    if search is not None:
        if isinstance(search.cv, list | dict):
            raise InputError(
                "tune.cv must be a number of folds or a hold-out fraction; data.split decides how rows are divided."
            )
        # What is tuned replaces what the model section says, so that adding tune: is the only edit needed.
        if search.alphas or search.lams:
            settings = settings.replace(alpha=None, lam=None)
        if search.gammas or search.length_scales or search.length_scale is not None:
            settings = settings.replace(gamma=None, length_scale=None)
        search, settings = search.resolved(settings, keys.data.noise_variance is not None)
    if settings.family.precomputed and keys.data.test_fraction:
        raise InputError(
            "A precomputed kernel cannot be split by rows. Give the test rows' kernel values as data.test."
        )
    return Job(name, keys, settings, search)


def _read(file: Path) -> tuple[dict[str, Any], document.Lines]:
    """Return a job file's content and the line of each key."""
    try:
        if file.stat().st_size > document.MOST_BYTES:
            raise InputError(
                f"{file} is larger than the {document.MOST_BYTES >> 10} KiB that a job file may be. Is it a data file?"
            )
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read the job file {file}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"The job file {file} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    data, lines = document.parse(text, file)
    if not isinstance(data, dict):
        raise InputError(
            f"{file} is not a job: it needs the keys data and output. 'krr-dask init' writes one to start from."
        )
    return data, lines


def _override(data: dict[str, Any], overrides: Sequence[str]) -> list[str]:
    """Put the values into the data, and return their keys."""
    keys: list[str] = []
    for override in overrides:
        key, equals, value = override.partition("=")
        key = key.strip()
        if not (key and equals):
            raise InputError(f"--set takes key=value, such as model.lam=1e-5; got {override!r}.")
        _assign(data, key, document.parse(value, f"--set {key}")[0], "--set")
        keys.append(key)
        rival = _RIVALS.get(key)
        if rival and f"model.{rival}" not in keys:
            data["model"].pop(rival, None)
    return keys


def _checked(values: dict[str, Any], folder: Path, origins: _Origins) -> Job:
    try:
        _put_in_dates(values)
        kernel_from = _kernel_from(values, folder)
        job = replace(_resolved(origins.name, JobKeys.model_validate(_filled(values, folder))), kernel_from=kernel_from)
    except ValidationError as error:
        raise _explained(error, origins) from None
    except InputError as error:
        raise InputError(f"{origins.of_message(str(error))}: {error}") from error
    try:
        require_known_solver(job.settings.solver)
    except InputError as error:
        raise InputError(f"{origins.of(('model', 'solver'))}: {error}") from None
    return job


def load_jobs(file: Path, overrides: Sequence[str] = ()) -> list[Job]:
    """Return the file's one job, or those of its sweep. ``overrides`` are ``key=value`` with dotted keys."""
    data, lines = _read(file)
    overridden = _override(data, overrides)
    jobs = []
    for point, values in _swept(data, set(overridden)):
        if point and isinstance(values.get("output"), str):
            values["output"] = f"{values['output'].rstrip('/')}/{point}"
        origins = _Origins(f"{file} [{point}]" if point else str(file), lines, overridden)
        jobs.append(_checked(values, file.absolute().parent, origins))
    return jobs
