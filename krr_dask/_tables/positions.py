"""Where the columns lay in a training file that had no names for them, so that later files can be matched to it."""

import json
from dataclasses import asdict, dataclass, field

from krr_dask._tables.names import numbered_names
from krr_dask._tables.table import Table

_KEY = "positions"


@dataclass(frozen=True)
class Positions:
    """The layout of a training file without names. It is stored among a model's conventions, by these fields' names."""

    #: The number of columns in a text without a header, and those of them that were targets.
    columns: int | None = None
    targets: list[str] = field(default_factory=list)
    #: The index of the first feature in a LIBSVM file.
    first_index: int | None = None

    @classmethod
    def of(cls, table: Table, targets: list[str]) -> "Positions":
        return cls(table.unnamed, targets if table.unnamed else [], table.numbering.first if table.numbering else None)

    @classmethod
    def from_conventions(cls, conventions: dict[str, str]) -> "Positions":
        data = json.loads(conventions.get(_KEY, "{}"))
        return cls(data.get("columns"), data.get("targets", []), data.get("first_index"))

    def to_conventions(self) -> dict[str, str]:
        return {} if self == Positions() else {_KEY: json.dumps(asdict(self))}

    def layouts(self, features: list[str]) -> dict[int, list[str]]:
        """Map a file's width to the training columns that it then has: all, all but the targets, or the features."""
        every = numbered_names(self.columns or 0)
        options = [name for name in every if name in features], [name for name in every if name not in self.targets]
        return {len(names): names for names in (*options, every) if set(features) <= set(names)}


def match_positions(test: Table, train: Table) -> None:
    """Give a test file the training file's columns, where it has no names by which to find them."""
    test.files[0].require_width(train.unnamed, train.location)
    if train.numbering:
        test.number_as(train.numbering)
