"""The keys of a job file. ``docs/jobs.md`` describes each."""

from typing import Annotated, Any, Self

from dask.utils import parse_timedelta
from pydantic import AfterValidator, Field, model_validator

from krr_dask._ingest.keys import DataKeys, Name
from krr_dask._runtime.budget import parse_memory
from krr_dask._settings import Checked, Count, Search, Settings


def _seconds(value: Any) -> Any:
    try:
        if parse_timedelta(value) > 0:
            return value
    except (ValueError, KeyError, TypeError, IndexError, AttributeError):
        pass
    raise ValueError(f"must be a duration such as 90s or 30m; got {value!r}")


def _size(value: Any) -> Any:
    if value is not None:
        parse_memory(value)
    return value


Share = Annotated[float, Field(gt=0, lt=1)]


class ClusterKeys(Checked):
    """The ``cluster`` section."""

    address: str | None = None
    manager: str | None = Field(None, alias="class")
    options: dict[str, Any] = {}
    workers: Count | None = None
    threads_per_worker: Count | None = None
    memory_limit: Annotated[Any, AfterValidator(_size)] = None
    wait: Annotated[Any, AfterValidator(_seconds)] = "5m"

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.address and (self.manager or self.options):
            raise ValueError("takes an address or a class with options, not both")
        if (self.address or self.manager) and (self.threads_per_worker or self.memory_limit):
            raise ValueError(
                "sets threads_per_worker and memory_limit only for local workers; give them to the workers, "
                "or under options"
            )
        return self


class JobKeys(Checked):
    """A whole job file, after its sweep is expanded."""

    data: DataKeys
    model: Settings
    tune: Search | None = None
    cluster: ClusterKeys | None = None
    storage_options: dict[str, Any] = Field({}, repr=False)
    interval: Share | None = 0.9
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    #: The day that ``{date}`` stands for; today if there is none.
    date: Name | None = None
    output: Name


SECTIONS: dict[str, type[Checked]] = {"data": DataKeys, "model": Settings, "tune": Search, "cluster": ClusterKeys}


def keys_of(section: type[Checked]) -> list[str]:
    return [field.alias or name for name, field in section.model_fields.items()]
