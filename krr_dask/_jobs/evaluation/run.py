"""An evaluation, from its files to its findings. With a report, an interrupted one resumes from beside that."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._formats.facts import Roles
from krr_dask._formats.json_record import plain
from krr_dask._jobs.evaluation import page
from krr_dask._jobs.evaluation.drift import drift_by_column
from krr_dask._jobs.evaluation.labels import roles_of
from krr_dask._jobs.evaluation.paired import common_score, paired
from krr_dask._jobs.evaluation.record import FORMAT, Difference, Drift, Findings
from krr_dask._jobs.evaluation.requirements import Requirement, figure_names
from krr_dask._jobs.evaluation.scoring import Candidate, LabelledData
from krr_dask._jobs.outcome import noted
from krr_dask._jobs.predict.opening import spare_bytes, work_beside
from krr_dask._jobs.report.intervals import coverage_warning
from krr_dask._jobs.report.metrics import Scored, single_scores
from krr_dask._runtime.budget import PROCESS_BYTES
from krr_dask._runtime.context import Context, digest
from krr_dask._runtime.opening import open_context
from krr_dask._storage.manifest import read_manifest
from krr_dask._tables.file import note
from krr_dask.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Request:
    model: Location
    #: Its roles are those that were given as flags. An empty name stands for none.
    data: LabelledData
    against: Location | None = None
    requirements: Sequence[str] = ()
    report: Location | None = None
    trust: bool = False
    memory_limit: str | None = None


def _roles(request: Request) -> Roles:
    """Return the columns that the flags name, or else those of the model's job."""
    given = request.data.roles
    known = roles_of(read_manifest(request.model), request.model)
    if not (given.targets or known.targets):
        raise InputError(
            f"The model at {request.model} does not know its target's name. Name a column of the data with "
            "--target. For a matrix, save it with its targets in one .npz file, as X and y."
        )
    weight = known.weight if given.weight is None else given.weight
    group = known.group if given.group is None else given.group
    return Roles(targets=given.targets or known.targets, weight=weight or None, group=group or None)


def _require_same_targets(request: Request, roles: Roles) -> None:
    assert request.against is not None
    theirs = roles_of(read_manifest(request.against), request.against).targets
    if theirs and sorted(theirs) != sorted(roles.targets) and not request.data.roles.targets:
        raise InputError(
            f"The model predicts {roles.targets}, but the other one {theirs}. If those are the same, name the data's "
            "columns with --target."
        )


@contextmanager
def _working(base: Context, report: Location | None, candidates: list[Candidate]) -> Iterator[Context]:
    if report is None:
        yield base
        return
    key = digest([candidate.identity() for candidate in candidates])
    with work_beside(report, key) as (_, folder), base.checkpointed(folder, keep=True) as context:
        yield context


def _difference(ours: Candidate, theirs: Candidate, score: str, group: str | None) -> Difference:
    found = paired(score, (ours.model, theirs.model), (ours.all_rows(), theirs.all_rows()))
    if np.isinf(found.half_width):
        note("All the rows are of one group, so the two models' difference has no confidence interval.")
    return Difference(
        path=str(theirs.location),
        test=theirs.scores()[0],
        n_test=found.rows,
        score=score,
        model=found.scores[0],
        other=found.scores[1],
        difference=found.difference,
        lower=plain(found.difference - found.half_width),
        upper=plain(found.difference + found.half_width),
        group=group,
        verdict=found.verdict(score),
    )


def _drift(ours: Candidate) -> dict[str, Drift]:
    sample = ours.feature_sample()
    if ours.profile is None or len(sample) == 0:
        note("The model has no profile of its training rows, so drift is not measured.")
        return {}
    return drift_by_column(ours.profile, ours.coding, sample)


def _warn(ours: Candidate, test: dict[str, Any], sample: Scored, dropped: int) -> None:
    for name in [name for name, value in single_scores(test).items() if not np.isfinite(value)]:
        note(f"These rows give no {name}. Their targets may be all alike, or outside the range of the model's loss.")
    if dropped:
        note(f"Left out {dropped:,} rows that lack their target, their weight or a prediction.")
    if ours.model.classes is not None and np.any(sample.y < 0):
        note(
            f"{np.mean(sample.y < 0):.1%} of the rows have a label that is none of the model's classes. They count as "
            "wrongly classified."
        )
    warning = None if ours.level is None else coverage_warning(sample, ours.level)
    if warning:
        note(warning)


def evaluate(request: Request) -> Findings:
    """Score the model, and write any report."""
    report = request.report
    if report is not None and not report.name.lower().endswith((".html", ".htm")):
        raise InputError(f"The report is a page, so {report} must end in .html. For JSON, use --json.")
    with noted() as notes, open_context(request.memory_limit, PROCESS_BYTES) as base:
        data = replace(request.data, roles=_roles(request))
        locations = [request.model]
        if request.against is not None:
            _require_same_targets(request, data.roles)
            locations.append(request.against)
        spare = min(spare_bytes(base.budget, location) for location in locations) / len(locations)
        ours, *others = (Candidate(base, location, data, report, spare, request.trust) for location in locations)
        names = figure_names(ours.model, ours.level is not None)
        requirements = [Requirement.parsed(text, names) for text in request.requirements]
        score = common_score(ours.model, others[0].model) if others else ""
        with _working(base, report, [ours, *others]) as context:
            for number, candidate in enumerate([ours, *others]):
                candidate.predict(context, f"predictions{number}", warns=candidate is ours)
            test, sample = ours.scores()
            count, dropped = ours.counts()
            _warn(ours, test, sample, dropped)
            against = _difference(ours, others[0], score, data.roles.group) if others else None
            drift = _drift(ours)
            figures = plain(test) | {
                "n_test": count,
                "drift": max((found.distance for found in drift.values()), default=None),
            }
            checked = [requirement.checked(figures) for requirement in requirements]
            findings = Findings(
                format=FORMAT,
                model=str(request.model),
                data=str(data.location),
                n_test=count,
                dropped_rows=dropped,
                test=plain(test),
                level=ours.level,
                against=against,
                drift=drift,
                requirements=checked,
                passed=all(each.met for each in checked) and not (against and against.verdict == "worse"),
                notes=notes,
            )
            if report is not None:
                report.write(page.render(findings, ours.model, sample, ours.targets).encode())
    return findings
