"""Matching the column names that a user wrote to those in a file."""

import fnmatch
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from krr_dask._data.checks import nearest
from krr_dask.errors import InputError

MOST_COLUMNS = 20_000


def plain_name(name: str) -> str:
    """Return the form in which names are compared.

    Letter case, spaces against underscores, and the "# " of ``numpy.savetxt`` do not tell names apart.
    """
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip().removeprefix("# ")


def numbered_names(count: int) -> list[str]:
    """Return the names column_1, column_2, ... for columns that have none."""
    return [f"column_{number}" for number in range(1, count + 1)]


def is_unnamed(name: str) -> bool:
    """Return whether a name is blank, or is one that pandas or Dask made up for an index."""
    return bool(re.fullmatch(r"\s*|Unnamed: \d+|__index_level_\d+__|__null_dask_index__", name))


class Header:
    """A file's column names, which are looked up by their ``plain_name``."""

    def __init__(self, names: Sequence[str], source: object) -> None:
        if len(names) > MOST_COLUMNS:
            raise InputError(
                f"{source} has {len(names):,} columns, past the limit of {MOST_COLUMNS:,}. "
                "Store wide features as one Parquet list column, or as .npy or Zarr."
            )
        self.names = [name.strip() for name in names]
        self._source = source
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(self.names):
            self._positions[plain_name(name)].append(position)

    def has(self, name: str) -> bool:
        return plain_name(name) in self._positions

    def position(self, name: str, role: str = "column") -> int:
        """Return the position of the one column with this name. An exact spelling wins over a loose match."""
        alike = self._positions.get(plain_name(name), [])
        found = [position for position in alike if self.names[position] == name.strip()] or alike
        if not found:
            choices = [name for name in self.names if not is_unnamed(name)]
            raise InputError(f"{self._source} has no {role} {name!r}. {nearest(name, choices)}")
        if len(found) > 1:
            raise InputError(f"{self._source} has {len(found)} columns named {name!r}. Rename all but one.")
        return found[0]

    def matching(self, patterns: Sequence[str], role: str) -> list[str]:
        """Return the columns that these names or shell-style patterns pick, in the order asked."""
        found: list[str] = []
        for pattern in patterns:
            matches = []
            if not self.has(pattern):
                matches = [name for name in self.names if fnmatch.fnmatchcase(name.casefold(), pattern.casefold())]
            found += [name for name in matches if not is_unnamed(name)] or [self.names[self.position(pattern, role)]]
        return list(dict.fromkeys(found))
