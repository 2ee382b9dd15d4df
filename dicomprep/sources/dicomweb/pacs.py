"""A PACS as a source. Each series is a bundle, whose files are passed on as they arrive and never touch the disk.

A file's path is its study's, its series' and its own UID.
"""

import io
import queue
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import IO
from urllib.parse import quote, unquote

import xxhash
from pydicom.filereader import read_partial

from dicomprep.cache.conditions import Condition
from dicomprep.errors import DicomprepError, Skip
from dicomprep.limits import Limits
from dicomprep.sources.base import Incomplete, Location, Source, SourceFile, Wanted
from dicomprep.sources.dicomweb import client
from dicomprep.sources.dicomweb.client import Client, Interrupted, Refused, text_of
from dicomprep.sources.dicomweb.qido import INSTANCE, Search, all_pages

_LEVELS = ("studies", "series", "instances")
_RESOURCE = re.compile(r"(.*?)(?:/studies/([^/]+)(?:/series/([^/]+)(?:/instances/([^/]+))?)?)?/*")
_FIRST_ANSWER = 10  # seconds
_USUAL_BYTES = 500_000  # of a file, for the progress bar, since a search tells no sizes
_AHEAD = 16  # files of one series that wait for their turn
_SOP_INSTANCE_UID = 0x00080018


class Pacs(Source):
    """A DICOMweb server, such as dicomweb+https://pacs.example/dicom-web."""

    connections = 3
    may_spool = False

    def __reduce__(self) -> tuple[type, tuple]:
        return Pacs, (self.root, self.number, self.access)

    @cached_property
    def server(self) -> Client:
        return Client(self.root, self.access)

    def exists(self) -> bool:
        with suppress(DicomprepError):
            return bool(self.resolve())
        return False

    def resolve(self) -> Sequence[Location]:
        """The root may go on to name a study, a series or an instance, as WADO-RS does."""
        root, *uids = _RESOURCE.fullmatch(self.root).groups()  # type: ignore[union-attr]
        try:
            Client(root, self.access).search("studies", {"limit": 1}, _FIRST_ANSWER)
        except Refused as error:
            raise DicomprepError(f"{error} Check that the URL's path is that of its DICOMweb service.") from None
        return [Location(root, "/".join(filter(None, uids)) + ".dcm" * bool(uids[2]))]

    def starts(self, paths: Sequence[str]) -> Sequence[str]:
        return paths

    def list(self, path: str = "", wanted: Wanted | None = None) -> Iterator[SourceFile]:
        uids = [unquote(name) for name in path.split("/") if name]
        if len(uids) > 2:
            yield SourceFile(self, path, path)
            return
        named = [
            Condition(f"{level}InstanceUID", "=", (uid,), "UI")
            for level, uid in zip(("Study", "Series"), uids, strict=False)
        ]
        found = Search(self.server, bool(self.access.options.get("trust_search"))).series(
            [*named, *self.access.conditions]
        )
        for series in found:
            series_path = self.path_of(*series.uids)
            count = len(self.instances(series_path)) if series.instances is None else series.instances
            # Files don't change under their UIDs, but a PACS does move a study to another patient.
            stamp = 1 + (xxhash.xxh3_64_intdigest(series.values["PatientID"].encode()) >> 2)
            if count:
                yield SourceFile(self, series_path, None, count, stamp, count * _USUAL_BYTES, is_bundle=True)

    @staticmethod
    def path_of(*uids: str) -> str:
        """The path of a study or of a series."""
        return "/".join(map(_name, uids))

    def instances(self, series: str) -> Sequence[str]:
        """The paths of the files of a series."""
        answers, _ = all_pages(self.server, f"{_resource(series)}/instances", {}, [INSTANCE])
        return sorted(f"{series}/{_name(text_of(answer, INSTANCE))}.dcm" for answer in answers)

    def open(self, file: SourceFile) -> IO[bytes]:
        if file.is_bundle:
            raise Skip("unsupported", "it is a whole series; name one instance, or use dp.ingest")
        try:
            (data,) = (data for _, data in self._retrieve(file.address or file.path, 1, Limits.inflated_bytes))
        except (DicomprepError, ValueError) as error:
            raise Skip("unreadable", f"the download failed: {str(error).rstrip('.')}") from error
        return io.BytesIO(data)

    def members(
        self, bundle: SourceFile, wanted: Callable[[SourceFile], bool], is_known: bool, limits: Limits
    ) -> Iterator[SourceFile]:
        if is_known:
            return self._explained(self._missing_files(bundle, wanted, limits))
        return self._explained(filter(wanted, _Ahead(self._all_files(bundle, limits))))

    def _explained(self, files: Iterator[SourceFile]) -> Iterator[SourceFile]:
        """A series that doesn't come whole fails by itself, unless the whole server is gone."""
        try:
            yield from files
        except (Interrupted, Refused) as error:
            self.resolve()
            reason = "truncated" if isinstance(error, Interrupted) else "unreadable"
            raise Incomplete(reason, f"the series didn't come whole: {str(error).rstrip('.')}") from error

    def _all_files(self, series: SourceFile, limits: Limits) -> Iterator[SourceFile]:
        for name, data in self._retrieve(series.path, series.size or 0, limits.inflated_bytes):
            yield SourceFile(self, f"{series.path}/{name}", None, None, series.stamp, len(data), data=data)

    def _missing_files(
        self, series: SourceFile, wanted: Callable[[SourceFile], bool], limits: Limits
    ) -> Iterator[SourceFile]:
        """One request for each file, unless most are missing or the server doesn't list them all."""
        listed = self.instances(series.path)
        missing = {path for path in listed if wanted(SourceFile(self, path, stamp=series.stamp))}
        if len(listed) < (series.size or 0) or 2 * len(missing) > len(listed):
            known = set(listed)
            files = self._all_files(series, limits)
            yield from (file for file in files if file.path in missing or (file.path not in known and wanted(file)))
            return
        for path in sorted(missing):
            for _, data in self._retrieve(path, 1, limits.inflated_bytes):
                yield SourceFile(self, path, None, None, series.stamp, len(data), data=data)

    def _retrieve(self, path: str, count: int, largest: int) -> Iterator[tuple[str, bytes]]:
        """The name and the bytes of each file at a path, once. It is asked for again until `count` have come."""
        seen: set[str] = set()
        for pause in (*client.PAUSES, None):
            try:
                for data in self.server.retrieve(_resource(path), largest):
                    if (name := _file_name(data)) not in seen:
                        seen.add(name)
                        yield name, data
                if len(seen) < count:
                    raise Interrupted(f"The server has sent {len(seen):,} of {count:,} files.")
                return
            except (Interrupted, Refused) as error:
                if pause is None or (isinstance(error, Refused) and error.status < 500):
                    raise
                time.sleep(pause)


def _name(uid: str) -> str:
    """A UID as a name in a path and in a URL, whatever a server has put into it."""
    return quote(uid, safe="") if uid.strip(".") else uid.replace(".", "%2E") or "none"


def _resource(path: str) -> str:
    names = path.removesuffix(".dcm").split("/")
    return "/".join(f"{level}/{name}" for level, name in zip(_LEVELS, names, strict=False))


def _file_name(data: bytes) -> str:
    """A file's name, after its SOP Instance UID. One that can't be read still gets a name, and fails in a worker."""
    with suppress(Exception):  # pydicom raises every kind on bad bytes
        head = read_partial(io.BytesIO(data), lambda tag, vr, length: tag > _SOP_INSTANCE_UID, force=True)
        if uid := head.get_item(_SOP_INSTANCE_UID).value:
            return _name(uid.decode("latin-1").strip(" \0")) + ".dcm"
    return xxhash.xxh3_64_hexdigest(data) + ".dcm"


class _Ahead(Iterator[SourceFile]):
    """Files that a thread of their own begins to download at once. It ends when nobody wants them any more."""

    def __init__(self, files: Iterator[SourceFile]) -> None:
        self._arrived: queue.SimpleQueue[SourceFile | Exception] = queue.SimpleQueue()
        self._room = threading.Semaphore(_AHEAD)
        dropped = threading.Event()
        weakref.finalize(self, _drop, dropped, self._room)
        threading.Thread(target=_download, args=(files, self._arrived, self._room, dropped), daemon=True).start()

    def __next__(self) -> SourceFile:
        if isinstance(file := self._arrived.get(), Exception):
            raise file
        self._room.release()
        return file


def _download(
    files: Iterator[SourceFile], arrived: queue.SimpleQueue, room: threading.Semaphore, dropped: threading.Event
) -> None:
    try:
        with closing(files):  # type: ignore[type-var]
            while room.acquire() and not dropped.is_set():
                arrived.put(next(files))
    except Exception as error:  # StopIteration too
        arrived.put(error)


def _drop(dropped: threading.Event, room: threading.Semaphore) -> None:
    dropped.set()
    room.release()
