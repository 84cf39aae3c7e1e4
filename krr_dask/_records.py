"""Records that checkpoints hold. Each field names its stored key, so renaming a field leaves the format alone."""

import dataclasses
from typing import Any, Self

from krr_dask._types import State


def stored(key: str, default: Any = dataclasses.MISSING) -> Any:
    """A field of a ``Record``. One that is added later needs a default, which older checkpoints get."""
    return dataclasses.field(default=default, metadata={"key": key})


@dataclasses.dataclass(frozen=True)
class Record:
    def to_state(self) -> State:
        return {field.metadata["key"]: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        keys = {field.name: field.metadata["key"] for field in dataclasses.fields(cls)}
        return cls(**{name: state[key] for name, key in keys.items() if key in state})

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)
