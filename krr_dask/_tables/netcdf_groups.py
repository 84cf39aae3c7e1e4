"""The groups of a NetCDF-4 file as one flat dataset."""

import fnmatch
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from krr_dask._tables.file import note
from krr_dask._tables.names import plain_name

_ROOT = "/"


def _helpers(group: Any) -> set[str]:
    """Return the variables that say where the others lie: indexes, further coordinates, bounds and grid mappings."""
    names = set(group.dims) | set(str(group.attrs.get("coordinates", "")).split())
    for variable in group.variables.values():
        for key in ("coordinates", "bounds", "grid_mapping"):
            names.update(word.strip(":") for word in str(variable.attrs.get(key, "")).split())
    return names & set(group.variables)


def _measurements(group: Any) -> list[str]:
    helpers = _helpers(group)
    return [name for name, variable in group.variables.items() if variable.ndim and name not in helpers]


def _full_name(path: str, name: str) -> str:
    return f"{path}/{name}".lstrip("/")


def _is_among(wanted: str, path: str, names: Sequence[str]) -> bool:
    """Return whether a name or a pattern picks any of a group's variables, by its name or by its path."""
    spellings = [plain_name(spelling) for name in names for spelling in (name, _full_name(path, name))]
    return plain_name(wanted) in spellings or bool(fnmatch.filter(spellings, plain_name(wanted)))


def root_suffices(root: Any, wanted: Sequence[str]) -> bool:
    """Return whether the groups below can be left unread."""
    return bool(_measurements(root)) and all(_is_among(name, _ROOT, list(root.variables)) for name in wanted)


def _main_group(groups: Mapping[str, Any], wanted: Sequence[str]) -> str:
    """Return the group of the first wanted measurement.

    Failing that, take the group of the first wanted coordinate, or of any measurement.
    """
    for candidates in (_measurements, lambda group: list(group.variables)):
        for name in wanted:
            for path, group in groups.items():
                if _is_among(name, path, candidates(group)):
                    return path
    return next((path for path, group in groups.items() if _measurements(group)), _ROOT)


def _agrees(group: Any, sizes: Mapping[str, int], variables: Mapping[str, Any]) -> bool:
    """Return whether a group agrees with those before it on each dimension and coordinate that they share."""
    same_sizes = all(sizes.get(axis, size) == size for axis, size in group.sizes.items())
    return same_sizes and all(
        group.variables[name].equals(variables[name]) for name in _helpers(group) & set(variables)
    )


def flattened(groups: Mapping[str, Any], wanted: Sequence[str], source: object) -> dict[str, Any]:
    """Return the variables of the main group, and of every other that is not on another grid.

    A measurement goes by its path, such as ``day/temp``, if it is wanted so, or if another has its name.
    """
    main = _main_group(groups, wanted)
    uses = Counter(name for group in groups.values() for name in group.variables)
    spelled_out = set(map(plain_name, wanted))

    def distance(path: str) -> tuple[bool, int]:
        """Rank the main group first, and then those above it, whose dimensions it may use."""
        is_above = f"{main}/".startswith(f"{path.rstrip('/')}/")
        return not is_above, -len(path) if is_above else 0

    sizes: dict[str, int] = {}
    variables: dict[str, Any] = {}
    for path in sorted(groups, key=distance):
        group = groups[path]
        if not _agrees(group, sizes, variables):
            if all(_is_among(name, path, list(group.variables)) for name in wanted):
                note(f"The groups {main} and {path} of {source} hold different grids. That of {main} is read.")
            continue
        sizes |= group.sizes
        helpers = _helpers(group)
        for name, variable in group.variables.items():
            full_name = _full_name(path, name)
            by_path = name not in helpers and (uses[name] > 1 or plain_name(full_name) in spelled_out)
            variables.setdefault(full_name if by_path else name, variable)
    return variables
