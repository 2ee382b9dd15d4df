"""The files that a DICOMDIR refers to, also where copying has renamed them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dicomprep.errors import DicomprepError, Skip, cause
from dicomprep.limits import Limits
from dicomprep.readers.blame import blaming_the_file
from dicomprep.readers.blob import Blob
from dicomprep.readers.dicom.header import Header
from dicomprep.readers.dicom.parse import parse
from dicomprep.readers.sniff import HEAD, sniff


def referenced_files(dicomdir: str, root: str) -> list[str]:
    """Their paths from `root`. One that can't be found keeps its name, so that it is reported as missing."""
    try:
        with _header(dicomdir) as header:
            records = header.items("DirectoryRecordSequence")
            wanted = {_path(record): record.text("ReferencedSOPInstanceUIDInFile") for record in records}
    except Skip as error:
        raise DicomprepError(f"Can't read the DICOMDIR {dicomdir}: {cause(error)}. Name its folder instead.") from error
    wanted.pop("", None)
    found = {path: path for path in wanted if os.path.exists(f"{root}/{path}")}
    if len(found) < len(wanted):
        others = {_plain(path): path for path in _files_under(root) if path not in found}
        found |= {path: others.pop(_plain(path)) for path in wanted.keys() - found.keys() if _plain(path) in others}
        by_uid = {uid: path for path, uid in wanted.items() if uid and path not in found}
        for other in others.values():
            if by_uid and (path := by_uid.pop(_uid_of(f"{root}/{other}"), None)):
                found[path] = other
    return [found.get(path, path) for path in wanted]


@contextmanager
def _header(path: str) -> Iterator[Header]:
    with blaming_the_file(), open(path, "rb") as file:
        if sniff(file.read(HEAD)) != "dicom":
            raise Skip("not-dicom", "not a DICOM file")
        file.seek(0)
        yield parse(Blob(file, os.path.getsize(path)), Limits()).header


def _path(record: Header) -> str:
    parts = (part.strip() for part in re.split(r"[\\/]", record.text("ReferencedFileID") or ""))
    return "/".join(part for part in parts if part not in ("", ".", ".."))


def _plain(path: str) -> str:
    """A path without what CD drives and copying programs do to it: case, a version, a dot or a suffix."""
    return re.sub(r"(\.(dcm|dicom|ima)?)?(;\d+)?$", "", path.lower(), count=1)


def _files_under(root: str) -> Iterator[str]:
    for folder, _, names in sorted(os.walk(root)):
        paths = (os.path.join(folder, name) for name in sorted(names))
        yield from (os.path.relpath(path, root) for path in paths if os.path.isfile(path))


def _uid_of(path: str) -> str:
    with suppress(Skip), _header(path) as header:
        return header.text("SOPInstanceUID") or ""
    return ""
