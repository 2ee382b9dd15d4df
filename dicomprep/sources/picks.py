"""What the user names as input: folders, files, globs, URLs, lists of paths and DICOMDIRs."""

import glob
import os
from collections.abc import Iterable
from typing import NamedTuple

from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.readers.sniff import HEAD, sniff
from dicomprep.sources import remote
from dicomprep.sources.access import Access, is_remote, split_host
from dicomprep.text import read_text

Sources = PathLike | Iterable[PathLike]
_DICOMDIR_CLASS = b"1.2.840.10008.1.3.10"
_LIST_SUFFIXES = (".txt", ".lst", ".list")


class Pick(NamedTuple):
    """A file or folder to read. Paths in the index are relative to `root`; `path` is "" for all of it."""

    root: str
    path: str = ""


def resolve(sources: Sources, access: Access, encoding: str | None = None) -> list[Pick]:
    """Check that each source is there, before anything is written. `encoding` is that of lists of paths."""
    try:
        names = [os.fspath(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    except TypeError:
        raise SettingError(f"Sources must be paths or URLs, not {sources!r}.") from None
    if not names or "" in names:
        raise SettingError("A source is missing or empty. Name a folder, a file, a glob or a URL.")
    alone = len(names) == 1
    return list(dict.fromkeys(pick for name in names for pick in _resolve(name, access, alone, encoding)))


def _resolve(name: str, access: Access, alone: bool, encoding: str | None) -> Iterable[Pick]:
    if is_remote(name := name.removeprefix("file://")):
        return [Pick(*pick) for pick in remote.resolve(access.admit(name), access)]
    path = os.path.abspath(os.path.expanduser(name))
    if os.path.isdir(path):
        return [Pick(os.path.realpath(path))]
    root = os.path.realpath(os.path.dirname(path))
    if os.path.lexists(path):
        return _from_file(path, root, access, alone, encoding) or [Pick(root, os.path.basename(path))]
    root = path
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    if matches := glob.glob(os.path.relpath(path, root), root_dir=root, recursive=True):
        root = os.path.realpath(root)
        return [Pick(root, match.rstrip("/")) for match in sorted(matches, key=remote.listing_order)]
    problem = "matches nothing" if glob.has_magic(name) else "does not exist"
    raise DicomprepError(f"The source {name} {problem}. Check its spelling.")


def _from_file(path: str, root: str, access: Access, alone: bool, encoding: str | None) -> list[Pick]:
    """What a DICOMDIR or a list of paths points to; nothing for any other file."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return []
    with open(path, "rb") as file:
        head = file.read(HEAD)
    kind = sniff(head)
    if kind == "dicom" and _DICOMDIR_CLASS in head[:512]:
        from dicomprep.sources.dicomdir import referenced_files

        return [Pick(root, name) for name in referenced_files(path, root)]
    is_text = (
        encoding
        and path.lower().endswith(_LIST_SUFFIXES)
        or head.startswith((b"\xff\xfe", b"\xfe\xff"))
        or b"\0" not in head
    )
    return _from_list(path, root, access, alone, encoding) if kind is None and is_text else []


def _from_list(path: str, root: str, access: Access, alone: bool, encoding: str | None) -> list[Pick]:
    """One path a line, relative to the list or to the working folder. It is a list if any of them exists."""
    try:
        lines = [line.strip() for line in read_text(path, encoding).split("\n")]
    except DicomprepError:
        if encoding and path.lower().endswith(_LIST_SUFFIXES):
            raise
        return []
    entries = [line.strip("\"'") for line in lines if line.strip("\"'") and not line.startswith("#")]
    picks = []
    any_found = False
    for entry in entries:
        if is_remote(entry):
            any_found = True
            host, rest = split_host(access.admit(entry))
            picks.append(Pick(host, rest.strip("/")))
            continue
        spellings = (os.path.expanduser(entry), entry.replace("\\", "/"))
        places = [os.path.normpath(os.path.join(base, name)) for base in (root, os.getcwd()) for name in spellings]
        found = next(filter(os.path.lexists, places), None)
        any_found |= found is not None and found.strip("/") != ""
        place = found or places[0]
        inside = (place + "/").startswith(root.rstrip("/") + "/")
        picks.append(Pick(root, place[len(root) :].strip("/")) if inside else Pick("/", place.strip("/")))
    if entries and not any_found and alone and path.lower().endswith(_LIST_SUFFIXES):
        raise DicomprepError(
            f"None of the paths in {path} exists, from {entries[0][:200]!r} on. "
            "Write one path a line, absolute or relative to the list. If the names look garbled, give encoding=."
        )
    return picks if any_found else []
