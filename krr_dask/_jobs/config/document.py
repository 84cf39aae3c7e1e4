"""YAML text as plain data, with the line of each key, within stated limits."""

import datetime
import io
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import TaggedScalar
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.scalarbool import ScalarBoolean

from krr_dask.errors import InputError

MOST_BYTES = 256 << 10
MOST_DEPTH = 20
MOST_VALUES = 50_000
Lines = dict[tuple[Any, ...], int]


def parse(text: str, source: object) -> tuple[Any, Lines]:
    """Return YAML text as plain Python values, and the line of each key by its path."""
    too_deep = InputError(f"{source} nests more than {MOST_DEPTH} levels deep. Flatten it.")
    try:
        depth = 0
        for event in YAML().parse(text):
            if isinstance(event, CollectionStartEvent):
                depth += 1
            elif isinstance(event, CollectionEndEvent):
                depth -= 1
            if depth > MOST_DEPTH:
                raise too_deep
        loaded = YAML().load(text)
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", None) or error).split(" with value ")[0].splitlines()[0]
        hint = ""
        if "\\t" in problem:
            hint = " Indent with spaces, not tabs."
        elif "escape" in problem:
            hint = " Put a Windows path in single quotes."
        line = f", line {mark.line + 1}" if mark and "\n" in text else ""
        raise InputError(f"{source}{line} is not valid YAML: {problem}.{hint}") from None
    lines: Lines = {}
    count = 0

    def plain(node: Any, path: tuple[Any, ...]) -> Any:
        """Convert a node of ruamel's to plain values, and record the lines of its keys."""
        nonlocal count
        count += 1
        if count > MOST_VALUES:  # aliases can make a small file expand without bound
            raise InputError(
                f"{source} expands to more than {MOST_VALUES:,} values. Use patterns for long lists of columns."
            )
        if len(path) > MOST_DEPTH:
            raise too_deep
        if isinstance(node, dict):
            lines.update({(*path, key): place[0] + 1 for key, place in (node.lc.data or {}).items()})  # type: ignore[attr-defined]
            return {plain(key, path): plain(value, (*path, key)) for key, value in node.items()}
        if isinstance(node, list):
            return [plain(item, (*path, index)) for index, item in enumerate(node)]
        if isinstance(node, TaggedScalar):
            if not str(node.tag).endswith(":str"):
                raise InputError(f"{source} uses the YAML tag {node.tag}. Write plain values.")
            return str(node.value)
        if isinstance(node, datetime.datetime):  # ruamel's own class loses its zone when it is copied
            return datetime.datetime.combine(node.date(), node.timetz())
        if isinstance(node, bool | ScalarBoolean):
            return bool(node)
        return next((kind(node) for kind in (int, float, str) if isinstance(node, kind)), node)

    return plain(loaded, ()), lines


def dump(data: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    out = io.StringIO()
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.representer.ignore_aliases = lambda *_: True
    yaml.dump(data, out)
    return out.getvalue()
