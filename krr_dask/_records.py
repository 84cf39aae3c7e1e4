"""Records that checkpoints and models hold. Each field names its stored key, so renaming it leaves the format alone."""

import dataclasses
from typing import Any, Self

from krr_dask._types import State


def stored(key: str, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field of a ``Record``. One that is added later needs a default, which older records get."""
    return dataclasses.field(default=default, metadata={"key": key})


@dataclasses.dataclass(frozen=True)
class Record:
    """Named arrays and numbers. A field that is None is not stored."""

    @classmethod
    def _keys_by_field(cls) -> dict[str, str]:
        return {field.name: field.metadata["key"] for field in dataclasses.fields(cls)}

    @classmethod
    def stored_keys(cls) -> frozenset[str]:
        return frozenset(cls._keys_by_field().values())

    @classmethod
    def is_in(cls, state: State) -> bool:
        """Tell whether the state has every key that has no default."""
        required = (field for field in dataclasses.fields(cls) if field.default is dataclasses.MISSING)
        return all(field.metadata["key"] in state for field in required)

    def to_state(self) -> State:
        values = {key: getattr(self, name) for name, key in self._keys_by_field().items()}
        return {key: value for key, value in values.items() if value is not None}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**{name: state[key] for name, key in cls._keys_by_field().items() if key in state})

    @classmethod
    def if_in(cls, state: State) -> Self | None:
        """Return the record that the state holds among other things, or None if it holds none."""
        return cls.from_state(state) if cls.is_in(state) else None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)
