"""What the user names as input: folders, files, globs, URLs, lists of paths and DICOMDIRs."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, Skip, cause
from dicomprep.readers.sniff import HEAD, sniff
from dicomprep.sources import remote
from dicomprep.sources.items import Options, is_remote
from dicomprep.text import read_text

Sources = PathLike | Iterable[PathLike]
_DICOMDIR_CLASS = b"1.2.840.10008.1.3.10"
_LIST_SUFFIXES = (".txt", ".lst", ".list")


class Pick(NamedTuple):
    """A file or folder to read. Paths in the index are relative to `root`; `path` is "" for all of it."""

    root: str
    path: str = ""


def resolve(sources: Sources, options: Options) -> list[Pick]:
    """Check that each source is there, before anything is written."""
    try:
        names = [os.fspath(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    except TypeError:
        raise SettingError(f"Sources must be paths or URLs, not {sources!r}.") from None
    if not names or "" in names:
        raise SettingError("A source is missing or empty. Name a folder, a file, a glob or a URL.")
    return list(dict.fromkeys(pick for name in names for pick in _resolve(name, options, len(names) == 1)))


def _resolve(name: str, options: Options, alone: bool) -> Iterable[Pick]:
    if is_remote(name := name.removeprefix("file://")):
        return [Pick(*pick) for pick in remote.resolve(name, options)]
    path = os.path.abspath(os.path.expanduser(name))
    if os.path.isdir(path):
        return [Pick(os.path.realpath(path))]
    root = os.path.realpath(os.path.dirname(path))
    if os.path.lexists(path):
        return _from_file(path, root, alone) or [Pick(root, os.path.basename(path))]
    root = path
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    if matches := glob.glob(os.path.relpath(path, root), root_dir=root, recursive=True):
        root = os.path.realpath(root)
        return [Pick(root, match.rstrip("/")) for match in sorted(matches, key=remote.listing_order)]
    problem = "matches nothing" if glob.has_magic(name) else "does not exist"
    raise DicomprepError(f"The source {name} {problem}. Check its spelling.")


def _from_file(path: str, root: str, alone: bool) -> list[Pick]:
    """What a DICOMDIR or a list of paths points to; nothing for any other file."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return []
    with open(path, "rb") as file:
        head = file.read(HEAD)
    kind = sniff(head)
    if kind == "dicom" and _DICOMDIR_CLASS in head[:512]:
        return list(_from_dicomdir(path, root))
    is_text = head.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" not in head
    return _from_list(path, root, alone) if kind is None and is_text else []


def _from_dicomdir(path: str, root: str) -> Iterator[Pick]:
    from dicomprep.limits import Limits
    from dicomprep.readers.blame import blaming_the_file
    from dicomprep.readers.blob import Blob
    from dicomprep.readers.header.parse import parse

    try:
        with blaming_the_file(), open(path, "rb") as file:
            records = parse(Blob(file, os.path.getsize(path)), Limits()).header.items("DirectoryRecordSequence")
            names = [record.text("ReferencedFileID") for record in records]
    except Skip as error:
        raise DicomprepError(f"Can't read the DICOMDIR {path}: {cause(error)}. Name its folder instead.") from error
    for name in filter(None, names):
        parts = [part.strip() for part in re.split(r"[\\/]", name) if part.strip() not in ("", ".", "..")]
        spellings = ("/".join(parts), "/".join(parts).lower())  # Linux mounts CDs in lower case
        if parts:
            yield Pick(root, next((s for s in spellings if os.path.exists(f"{root}/{s}")), spellings[0]))


def _from_list(path: str, root: str, alone: bool) -> list[Pick]:
    """One path a line, relative to the list or to the working folder. It is a list if any of them exists."""
    try:
        lines = [line.strip() for line in read_text(path).split("\n")]
    except DicomprepError:
        return []
    entries = [line.strip("\"'") for line in lines if line.strip("\"'") and not line.startswith("#")]
    picks = []
    any_found = False
    for entry in entries:
        if is_remote(entry):
            any_found = True
            picks.append(Pick(*remote.split_bucket(entry)))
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
            "Write one path a line, absolute or relative to the list."
        )
    return picks if any_found else []
