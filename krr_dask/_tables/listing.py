"""Which files a path, a folder or a glob stands for, and in what order."""

import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from urllib.parse import unquote

from dask.utils import natural_sort_key
from fsspec.utils import glob_translate

from krr_dask._data.location import Location
from krr_dask._tables.file import note
from krr_dask._tables.formats import ALL_KINDS, FOLDER_KINDS, KINDS, is_zarr, suffix_of
from krr_dask.errors import InputError

#: What lies beside data without being data.
_PAPERS = ("md", "rst", "yaml", "yml", "html", "pdf", "py", "ipynb", "crc")
#: The fields by which remote stores tell one version of a file from the next.
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "created")
_EXPORT = "Export the table's current rows as plain Parquet."


def input_files(location: Location) -> list[Location]:
    """Return the data files at a path, folder or glob.

    They are in natural order, as Dask reads them: part.2 comes before part.10.
    """
    if location.exists():
        if location.fs.isfile(location.url) or is_zarr(location):
            return [location]
        files = _in_folder(location)
    else:
        matches = _matches(location)
        files = [file for match in matches for file in ([match] if _is_file(match) else _in_folder(match))]
    files = _once_each(sorted(set(files), key=lambda file: (natural_sort_key(file.url), file.url)))
    _refuse_superseded(location, files)
    return files


def _is_file(match: Location) -> bool:
    if not match.exists():
        raise _broken(match.url)
    return match.fs.isfile(match.url) or is_zarr(match)


def _broken(path: str) -> InputError:
    return InputError(f"{path} is a link that leads nowhere. Mend it or remove it.")


def _matches(pattern: Location) -> list[Location]:
    """Return the files and folders that a glob matches. Among several, those that start with . or _ are passed over."""
    if not glob.has_magic(pattern.url):
        paths = []
    elif pattern.local and "**" in pattern.url:  # the standard library would follow a loop of links
        root = re.split(r"[*?[]", pattern.url)[0].rpartition("/")[0]
        files = [PurePosixPath(root, path) for path in (_walk(root) if os.path.isdir(root) else ())]
        below = {str(path) for file in files for path in (file, *file.parents)}
        paths = list(filter(re.compile(glob_translate(pattern.url)).match, below))
    elif pattern.local:  # fsspec does not look inside linked folders
        paths = [path.replace(os.sep, "/").rstrip("/") for path in glob.glob(pattern.url)]
    else:
        paths = list(map(pattern.fs.unstrip_protocol, pattern.fs.glob(pattern.url)))
    matches = [Location(path, pattern.options) for path in paths]
    if len(matches) > 1:
        _note_passed_over(pattern, [m.name for m in matches if m.name[:1] == "_" and suffix_of(m) in KINDS])
        matches = [match for match in matches if match.name[:1] not in "._"]
    if not matches:
        raise InputError(f"{pattern} does not exist. In a job, a relative path starts at the job file's folder.")
    return matches


def _walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the files below a local folder, through links.

    Unlike fsspec's walk, it raises at a folder it cannot list.
    """
    above += (os.path.join(os.path.realpath(folder), ""),)
    for name in os.listdir(folder):
        path = f"{folder}/{name}"
        if not os.path.isdir(path):
            yield name
        elif not any(parent.startswith(os.path.join(os.path.realpath(path), "")) for parent in above):  # no loop
            yield from (f"{name}/{below}" for below in _walk(path, above))


def files_below(folder: Location) -> list[str]:
    """Return the path of each file below a folder, relative to that folder."""
    if folder.local:
        paths = []
        for path in _walk(folder.url):
            file = folder / path
            name = file.name
            if os.path.exists(file.url):
                paths.append(path)
            elif name[0] not in "._" and ("=" in name or "." not in name or suffix_of(file) in FOLDER_KINDS):
                raise _broken(file.url)
        return paths
    root = folder.fs._strip_protocol(folder.url)
    found = (path.removeprefix(root).lstrip("/") for path in folder.fs.find(root))
    return [path for path in found if path and not path.endswith("/")]


def version_of(location: Location) -> str:
    """Return a text that changes whenever the file, or any file of a store, is written."""
    try:
        if not location.fs.isfile(location.url):
            if location.local:
                return str([(name, version_of(location / name)) for name in sorted(files_below(location))])
            found = location.fs.find(location.url, detail=True)
            return str([(name, *map(found[name].get, _VERSION_FIELDS)) for name in sorted(found)])
        if location.local:
            status = os.stat(location.url)
            return f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"
        return str(list(map(location.fs.info(location.url).get, _VERSION_FIELDS)))
    except FileNotFoundError:
        return "gone"


def _in_folder(folder: Location) -> list[Location]:
    """Return a folder's data files, which must be of one kind, and warn of others that may hold rows."""
    found = []
    others = []
    paths = files_below(folder)
    visible = [path for path in paths if not {part[:1] for part in path.split("/")} & {".", "_"}]
    suffixes = {suffix_of(folder / path) for path in visible}
    kinds = next((kinds for kinds in (FOLDER_KINDS, KINDS) if suffixes & kinds.keys()), ALL_KINDS)
    for path in paths:
        marks = {part[:1] for part in path.split("/")}
        suffix = suffix_of(folder / path)
        if not marks & {".", "_"} and suffix in kinds:
            found.append(folder / path)
        elif "." not in marks and not path.startswith("_delta_log/"):
            paper = suffix in _PAPERS or path.lower().startswith(("readme", "licen"))
            may_hold_rows = suffix in kinds if "_" in marks else not paper
            if may_hold_rows:
                others.append(path)
    if len({kinds[suffix_of(file)] for file in found}) != 1:
        raise InputError(
            f"The folder {folder} must hold data files of one kind. Name them with a pattern such as '*.csv'."
        )
    _note_passed_over(folder, others)
    return found


def _note_passed_over(place: Location, names: list[str]) -> None:
    if names:
        note(
            f"Did not read {len(names):,} files in {place}, such as {min(names)!r}. If they hold rows, give them the "
            "other files' suffix, and no leading underscore in their path."
        )


def _once_each(files: list[Location]) -> list[Location]:
    """Keep one path to each file, by preference one with no link in it.

    A link such as ``latest`` would otherwise double the rows that it leads to.
    """
    if not files[0].local:
        return files
    real = {file: os.path.realpath(file.url) for file in files}
    root = os.path.commonpath([file.url for file in files])
    direct = {file for file in files if real[file] == os.path.realpath(root) + file.url.removeprefix(root)}
    chosen = {real[file]: file for file in (*reversed(files), *direct)}
    if repeats := [file for file in files if chosen[real[file]] != file]:
        note(f"Left out {len(repeats):,} links to files that are read anyway, such as {repeats[0]}.")
    return [file for file in files if chosen[real[file]] == file]


def _refuse_superseded(given: Location, files: list[Location]) -> None:
    """Refuse a Delta, Iceberg or Hudi table that may hold replaced rows.

    These formats keep replaced files beside the current ones, and only a log tells them apart.
    """
    parquet = [file for file in files if FOLDER_KINDS.get(suffix_of(file)) == "parquet"]
    if not parquet:
        return
    folder = parquet[0].parent
    while "=" in folder.name:
        folder = folder.parent
    roots = [folder]
    if folder != given or folder.name == "data":
        roots.append(folder.parent)
    for root in roots:
        if (root / "_delta_log").exists():
            current = _delta_files(root)
            if any(file.url.startswith(f"{root}/") and file not in current for file in parquet):
                raise InputError(f"{root} is a Delta table that may hold replaced or deleted rows. {_EXPORT}")
        iceberg = folder.name == "data" and any(n.endswith(".metadata.json") for n in (root / "metadata").names())
        if iceberg or (root / ".hoodie").exists():
            problem = f"{root} is {'an Iceberg' if iceberg else 'a Hudi'} table, whose files may hold replaced rows."
            if given.exists():
                raise InputError(f"{problem} {_EXPORT} If it was only ever added to, name its files with a pattern.")
            note(f"{problem} Every file that the pattern matches is read.")


def _delta_files(root: Location) -> set[Location]:
    """Return the files that the log shows to be current in full."""
    current = set()
    log = root / "_delta_log"
    for name in log.names():
        if name.removesuffix(".json").isdigit():
            try:
                actions = [json.loads(line) for line in (log / name).read().splitlines() if line.strip()]
            except ValueError:
                return set()
            for action in actions:
                change = action.get("add") or action.get("remove")
                if change and "add" in action and not change.get("deletionVector"):
                    current.add(root / unquote(change["path"]))
                elif change:
                    current.discard(root / unquote(change["path"]))
    return current
