"""From what the user names to the files under it: folders, files, globs, URLs, lists of paths and DICOMDIRs."""

import glob
import os
import pkgutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, Skip
from dicomprep.limits import Limits
from dicomprep.readers.sniff import HEAD, sniff
from dicomprep.sources.archives import Unpacker
from dicomprep.sources.base import Access, FileKey, Location, Source, SourceFile, listing_order
from dicomprep.sources.local import LocalFolder
from dicomprep.sources.remote import RemoteStore
from dicomprep.text import read_text
from dicomprep.urls import PACS_SCHEMES, is_url, split_host

Sources = PathLike | Iterable[PathLike]
#: The kinds of source that have a URL scheme of their own. Each is loaded on first use. fsspec gets all others.
SCHEMES = dict.fromkeys(PACS_SCHEMES, "dicomprep.sources.pacs.source:Pacs")
_DICOMDIR_CLASS = b"1.2.840.10008.1.3.10"
_LIST_SUFFIXES = (".txt", ".lst", ".list")


def open_source(root: str, number: int, access: Access) -> Source:
    """The source at a folder or URL."""
    if not is_url(root):
        return LocalFolder(root, number, access)
    name = SCHEMES.get(root.partition("://")[0])
    return (pkgutil.resolve_name(name) if name else RemoteStore)(root, number, access)


def list_files(locations: Iterable[Location], access: Access, numbers: Mapping[str, int]) -> Iterator[SourceFile]:
    """Every file at some locations. `numbers` has each root's place among the cache's sources."""
    sources = {root: open_source(root, number, access) for root, number in numbers.items()}
    for root, path in locations:
        seen: set[str] = set()
        for file in sources[root].list(path):
            while file.path in seen:
                skip = Skip("unreadable", "its source lists another file under the same name")
                file = SourceFile(file.source, f"{file.path} (again)", size=file.size, skip=skip)
            seen.add(file.path)
            yield file


def number_roots(locations: Iterable[Location]) -> dict[str, int]:
    """The numbers that a new cache would give the roots of some locations."""
    return {root: number for number, root in enumerate(dict.fromkeys(root for root, _ in locations))}


def find_files(keys: Iterable[FileKey], roots: Sequence[str], access: Access, limits: Limits) -> Iterator[SourceFile]:
    """Find some of a cache's source files again, inside archives too. Those that are gone are left out."""
    paths = defaultdict(set)
    for number, path in keys:
        paths[number].add(path)
    for number in sorted(paths):
        source = open_source(access.admit(roots[number]), number, access)
        yield from find_in(source, paths[number], holders_of(paths[number]), limits)


def find_in(source: Source, paths: Collection[str], holders: Collection[str], limits: Limits) -> Iterator[SourceFile]:
    """The files of one source that have some paths. Only their `holders` are entered."""

    def wanted(path: str) -> bool:
        return path in paths or path in holders

    def unpack(file: SourceFile) -> Iterator[SourceFile]:
        for found in unpacker.expand(file, any_name=file.path in holders):
            if found.path in paths and not found.skip:
                yield found
            elif found is not file and found.path in holders and not found.skip:
                yield from unpack(found)

    unpacker = Unpacker(limits, lambda file: wanted(file.path))
    try:
        for file in (file for start in source.starts(sorted(paths)) for file in source.list(start, wanted)):
            if wanted(file.path):
                yield from unpack(file)
    except (DicomprepError, OSError):  # a source that can't be listed any more
        return


def holders_of(paths: Iterable[str]) -> set[str]:
    """The folders and archives that some paths lie in."""
    return {parent for path in paths for parent in parents(path)}


def parents(path: str) -> Iterator[str]:
    """The folders and archives that a path lies in, the nearest first."""
    while path := path.rpartition("/")[0]:
        yield path


def resolve(sources: Sources, access: Access, encoding: str | None = None) -> list[Location]:
    """Check that each source is there, before anything is written. `encoding` is that of lists of paths."""
    try:
        names = [os.fspath(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    except TypeError:
        raise SettingError(f"Sources must be paths or URLs, not {sources!r}.") from None
    if not names or "" in names:
        raise SettingError("A source is missing or empty. Name a folder, a file, a glob or a URL.")
    alone = len(names) == 1
    for name in names:  # so that a PACS knows whether some options may be another source's
        access.admit(name)
    return list(dict.fromkeys(place for name in names for place in _resolve(name, access, alone, encoding)))


def _resolve(name: str, access: Access, alone: bool, encoding: str | None) -> Iterable[Location]:
    if is_url(name := name.removeprefix("file://")):
        return open_source(access.admit(name), 0, access).resolve()
    path = os.path.abspath(os.path.expanduser(name))
    if os.path.isdir(path):
        return [Location(os.path.realpath(path))]
    root = os.path.realpath(os.path.dirname(path))
    if os.path.lexists(path):
        return _from_file(path, root, access, alone, encoding) or [Location(root, os.path.basename(path))]
    root = path
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    if matches := glob.glob(os.path.relpath(path, root), root_dir=root, recursive=True):
        root = os.path.realpath(root)
        return [Location(root, match.rstrip("/")) for match in sorted(matches, key=listing_order)]
    problem = "matches nothing" if glob.has_magic(name) else "does not exist"
    raise DicomprepError(f"The source {name} {problem}. Check its spelling.")


def _from_file(path: str, root: str, access: Access, alone: bool, encoding: str | None) -> list[Location]:
    """What a DICOMDIR or a list of paths points to; nothing for any other file."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return []
    with open(path, "rb") as file:
        head = file.read(HEAD)
    kind = sniff(head)
    if kind == "dicom" and _DICOMDIR_CLASS in head[:512]:
        from dicomprep.sources.dicomdir import referenced_files

        return [Location(root, name) for name in referenced_files(path, root)]
    is_text = (
        encoding
        and path.lower().endswith(_LIST_SUFFIXES)
        or head.startswith((b"\xff\xfe", b"\xfe\xff"))
        or b"\0" not in head
    )
    return _from_list(path, root, access, alone, encoding) if kind is None and is_text else []


def _from_list(path: str, root: str, access: Access, alone: bool, encoding: str | None) -> list[Location]:
    """One path a line, relative to the list or to the working folder. It is a list if any of them exists."""
    try:
        lines = [line.strip() for line in read_text(path, encoding).split("\n")]
    except DicomprepError:
        if (encoding or alone) and path.lower().endswith(_LIST_SUFFIXES):
            raise
        return []
    entries = [line.strip("\"'") for line in lines if line.strip("\"'") and not line.startswith("#")]
    locations: list[Location] = []
    any_found = False
    for entry in entries:
        if entry.partition("://")[0] in SCHEMES:
            any_found = True
            locations += _resolve(entry, access, alone, encoding)
            continue
        if is_url(entry):
            any_found = True
            host, rest = split_host(access.admit(entry))
            locations.append(Location(host, rest.strip("/")))
            continue
        spellings = (os.path.expanduser(entry), entry.replace("\\", "/"))
        places = [os.path.normpath(os.path.join(base, name)) for base in (root, os.getcwd()) for name in spellings]
        found = next(filter(os.path.lexists, places), None)
        any_found |= found is not None and found.strip("/") != ""
        place = found or places[0]
        inside = (place + "/").startswith(root.rstrip("/") + "/")
        locations.append(Location(root, place[len(root) :].strip("/")) if inside else Location("/", place.strip("/")))
    if entries and not any_found and alone and path.lower().endswith(_LIST_SUFFIXES):
        raise DicomprepError(
            f"None of the paths in {path} exists, from {entries[0][:200]!r} on. "
            "Write one path a line, absolute or relative to the list. If the names look wrong, give encoding=."
        )
    return locations if any_found else []
