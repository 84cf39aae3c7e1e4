"""What a job's first rows say about its columns. It is stored with the parsed blocks."""

from dataclasses import dataclass
from typing import Any

from krr_dask._tables.coding import Column


@dataclass(frozen=True)
class Layout:
    """The feature and target columns in use, with their kinds."""

    columns: list[Column]
    targets: list[Column]
    #: Columns with no value so far, and the kind of the column that a time split goes by.
    empty: list[str]
    key_kind: str | None
    notes: list[str]
    #: The size of a parsed row.
    row_bytes: float

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Layout":
        columns, targets = (list(map(Column.from_json, data[key])) for key in ("columns", "targets"))
        return cls(columns, targets, data["empty"], data["key_kind"], data["notes"], data["row_bytes"])

    def to_json(self) -> dict[str, Any]:
        return {
            "columns": [column.to_json() for column in self.columns],
            "targets": [column.to_json() for column in self.targets],
            "empty": self.empty,
            "key_kind": self.key_kind,
            "notes": self.notes,
            "row_bytes": self.row_bytes,
        }

    @property
    def classifies(self) -> bool:
        return self.targets[0].kind == "text"

    @property
    def texts(self) -> list[str]:
        """The columns that have levels: text features, and then class labels."""
        return [column.name for column in self.columns + self.targets if column.kind == "text"]
