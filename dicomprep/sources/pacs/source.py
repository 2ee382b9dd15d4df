"""A PACS as a source. Each series is a bundle, whose files are passed on as they arrive and never touch the disk.

A file's path is its study's, its series' and its own UID.
"""

import io
import pkgutil
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO
from urllib.parse import quote, unquote

import xxhash

from dicomprep.cache.conditions import Condition
from dicomprep.checks import yes_or_no
from dicomprep.errors import DicomprepError, Skip
from dicomprep.glossary import Record
from dicomprep.limits import Limits
from dicomprep.readers.dicom.walk import uids_in
from dicomprep.sources.base import Access, Inbox, Location, Source, SourceFile, Wanted
from dicomprep.sources.pacs.catalogue import OF_SERIES, OF_STUDIES, Catalogue, Series
from dicomprep.sources.pacs.server import (
    CONNECTIONS,
    SERIES,
    STUDY,
    Found,
    Interrupted,
    Refused,
    RequestFailed,
    Retrieval,
    Server,
    in_parallel,
    patiently,
)

_RESOURCE = re.compile(r"(.*?)(?:/studies/([^/]+)(?:/series/([^/]+)(?:/instances/([^/]+))?)?)?/*")
_LEVELS = ("studies", "series", "instances")
_USUAL_BYTES = 500_000  # of a file, for the progress bar, since a search tells no sizes
_PATIENCE = 3  # downloads in a row that may fail before the rest get only one try
_opening = threading.Lock()


class Pacs(Source):
    """A PACS, such as dicomweb+https://pacs.example/dicom-web or dimse://pacs.example:104/ARCHIVE."""

    connections = CONNECTIONS
    may_spool = False
    tells_deletions = True
    _failures = 0  # in a row

    @classmethod
    def at(cls, url: str, access: Access) -> tuple["Pacs", str]:
        """The PACS of a user's URL, and the path of any study, series or instance that it names. Raises if down."""
        ((root, path),) = cls(access.admit(url), 0, access).resolve()
        return cls(root, 0, access), path

    @property
    def catalogue(self) -> Catalogue:
        """What the PACS holds. A run has one for each PACS, which is reached when it is made."""
        with _opening:
            if self.root not in self.access.connected:
                kind = "dimse:DimseServer" if self.root.startswith("dimse:") else "dicomweb:WebServer"
                server: Server = pkgutil.resolve_name(f"dicomprep.sources.pacs.{kind}")(self.root, self.access)
                is_trusted = yes_or_no("trust_search", self.access.options.get("trust_search", False))
                server.check()
                self.access.connected[self.root] = Catalogue(server, is_trusted)
            return self.access.connected[self.root]

    def exists(self) -> bool:
        with suppress(DicomprepError):
            return bool(self.resolve())
        return False

    def resolve(self) -> Sequence[Location]:
        """The root may go on to name a study, a series or an instance, as WADO-RS does."""
        root, *names = _RESOURCE.fullmatch(self.root).groups()  # type: ignore[union-attr]
        _ = Pacs(root, self.number, self.access).catalogue
        return [Location(root, path_of(*map(unquote, filter(None, names))))]

    def url_of(self, *uids: str) -> str:
        """The URL of a study, a series or an instance."""
        return "/".join([self.root, *(f"{level}/{_name(uid)}" for level, uid in zip(_LEVELS, uids, strict=False))])

    def starts(self, paths: Sequence[str]) -> Sequence[str]:
        return paths

    def list(self, path: str = "", wanted: Wanted | None = None) -> Iterator[SourceFile]:
        if len(uids_of(path)) == len(_LEVELS):
            yield SourceFile(self, path, path)
            return
        for study, all_series, failure in self.catalogue.studies([*conditions_of(path), *self.access.conditions]):
            if failure:
                skip = Skip("unreadable", f"the study's series are unknown: {str(failure).rstrip('.')}")
                yield SourceFile(self, path_of(study[STUDY]), skip=skip, is_bundle=True, about=_about(study))
            yield from map(self._bundle, all_series)

    def _bundle(self, series: Series) -> SourceFile:
        # Files don't change under their UIDs, but a PACS does move a study to another patient.
        stamp = 1 + (xxhash.xxh3_64_intdigest(series.values["PatientID"].encode()) >> 2)
        weight = (series.size or 1) * _USUAL_BYTES
        path = path_of(series.study, series.uid)
        return SourceFile(self, path, series, None, stamp, weight, is_bundle=True, about=_about(series.values))

    def files(self, path: str, conditions: Sequence[Condition], modalities: Collection[str]) -> Sequence[SourceFile]:
        """The files of some modalities under a path, to be fetched when opened. Raises unless all are known."""
        if len(uids_of(path)) == len(_LEVELS):
            return [SourceFile(self, path, path)]
        studies = self.catalogue.studies([*conditions_of(path), *conditions])
        if failure := next((study.failure for study in studies if study.failure), None):
            raise failure
        chosen = [one for study in studies for one in study.series if one.values["Modality"] in ("", *modalities)]
        paths = []
        for series, (uids, is_whole) in zip(chosen, in_parallel(self.catalogue.instances, chosen), strict=True):
            if not is_whole:
                raise self.catalogue.cut_error(f"{len(uids):,} instances of the series {series.uid}")
            paths += [path_of(series.study, series.uid, uid) for uid in sorted(uids)]
        return [SourceFile(self, path, path) for path in paths]

    def values_of(self, keyword: str, studies: Collection[str] | None = None) -> Collection[str] | None:
        if keyword not in OF_STUDIES + OF_SERIES or self.root not in self.access.connected:
            return None
        values = {value for value, study in self.catalogue.told[keyword] if studies is None or study in studies}
        return None if "" in values else values

    def look_up(self, bundles: Collection[str]) -> Mapping[str, SourceFile | None]:
        found = self.catalogue.look_up([(study, series) for study, series in map(uids_of, bundles)])
        return {path_of(*uids): series and self._bundle(series) for uids, series in found.items()}

    def open(self, file: SourceFile) -> IO[bytes]:
        if file.is_bundle:
            raise Skip("unsupported", "it is a whole series; name one instance, or use dp.ingest")
        study, series, instance = uids_of(file.address or file.path)
        files: dict[str, bytes] = {}
        download = _Download(self.catalogue, Series(study, series, {}), Inbox(Limits()), files.__setitem__)
        with self._downloading(download, "the download failed"):
            download.instance(instance)
        return io.BytesIO(files[instance])

    @contextmanager
    def _downloading(self, download: "_Download", failure: str) -> Iterator[None]:
        """A block in which a failed request costs only its file or series, unless the whole server is gone."""
        download.is_patient = self._failures < _PATIENCE
        try:
            yield
        except RequestFailed as error:
            self._failures += 1
            self.catalogue.server.check()
            raise Skip("unreadable", f"{failure}: {str(error).rstrip('.')}") from error
        self._failures = 0

    def members(self, bundle: SourceFile, cached: Mapping[str, bool], inbox: Inbox) -> Collection[str]:
        series: Series = bundle.address

        def keep(uid: str, data: bytes) -> None:
            path = path_of(series.study, series.uid, uid)
            inbox.put(SourceFile(self, path, None, None, bundle.stamp, len(data), data=data, in_bundle=True))

        known = {uids_of(path)[2]: is_current for path, is_current in cached.items()}
        current = [uid for uid, is_current in known.items() if is_current]
        download = _Download(self.catalogue, series, inbox, keep, current)
        with self._downloading(download, "the series didn't come whole"):
            uids = download.series(known)
        return [path_of(series.study, series.uid, uid) for uid in uids]


class _Download:
    """The download of one series: in one request if most of it is needed, and then what is missing by instance.

    Args:
        catalogue: Its server's.
        series: The series.
        inbox: Gives room for its files.
        keep: Is given each instance that is needed, once, with its UID.
        current: The instances that are not needed.

    Attributes:
        is_patient: Whether a request that is interrupted is made again.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        series: Series,
        inbox: Inbox,
        keep: Callable[[str, bytes], None],
        current: Collection[str] = (),
    ) -> None:
        self._catalogue = catalogue
        self._series = series
        self._inbox = inbox
        self._keep = keep
        self._have = set(current)
        self._came: set[str] = set()
        self.is_patient = True

    def _trying(self, request: Callable[[], None]) -> None:
        return patiently(request) if self.is_patient else request()

    def series(self, known: Collection[str]) -> set[str]:
        """Fetch what is needed, and return the UIDs of all instances. `known` are those of an earlier run."""
        size = self._series.size
        is_tried = bool(size and not known)
        # The files tell their UIDs, and listing them would take a server as long again as sending them.
        if is_tried and self._try_at_once() and len(self._came) == size:
            return self._came
        listed, is_whole = self._catalogue.instances(self._series, {*known, *self._came})
        if not is_whole or not (listed or known):
            self._trying(partial(self._unlisted, listed))
            return self._came
        if not is_tried and 2 * len(listed - self._have) > len(listed):
            self._try_at_once()
        try:
            for uid in sorted(listed - self._have):
                self.instance(uid)
        except Refused:  # some servers send only whole series
            self._try_at_once()
            if listed - self._have:
                raise
        return listed | self._came

    def instance(self, uid: str) -> None:
        """Fetch one instance."""

        def request() -> None:
            self._retrieve(uid)
            if uid not in self._have:
                raise Interrupted(f"{self._catalogue.server.name} doesn't send the instance {uid}.")

        self._trying(request)

    def _try_at_once(self) -> bool:
        """Ask for the whole series, and return whether the server thinks that it has sent it."""
        with suppress(RequestFailed):
            self._retrieve(None)
            return True
        return False

    def _unlisted(self, listed: set[str]) -> None:
        """Fetch a series whose list of instances may be cut, so that only the files themselves say what it has."""
        self._retrieve(None)
        size = max(self._series.size or 0, len(listed | self._came))
        if len(self._came) < size:
            raise Interrupted(
                f"{self._catalogue.server.name} has sent {len(self._came):,} of {size:,} files. If it only counts "
                "wrongly, say so with --storage trust_search=true."
            )

    def _retrieve(self, instance: str | None) -> None:
        series = self._series
        taking = threading.Lock()  # the files of a C-MOVE come on another thread, which may outlast the request
        is_over = False

        def take(data: bytes) -> bool:
            study, series_uid, uid = uids_in(data)
            if not uid or (study, series_uid) != (series.study, series.uid) or instance not in (None, uid):
                return False
            with taking:
                if is_over:
                    return False
                if uid not in self._have:
                    self._keep(uid, data)
                self._have.add(uid)
                self._came.add(uid)
            return True

        try:
            self._catalogue.server.retrieve(Retrieval(series.study, series.uid, instance, self._inbox, take))
        finally:
            with taking:
                is_over = True


def _about(values: Found) -> Record:
    """What a search says of a study or a series, by the columns of the index."""
    columns = {"patient_id": "PatientID", "study_uid": STUDY, "series_uid": SERIES, "modality": "Modality"}
    return {column: values.get(keyword) or None for column, keyword in columns.items()}


def _name(uid: str) -> str:
    """A UID as a name in a path, whatever a server has put into it."""
    return quote(uid, safe="") if uid.strip(".") else uid.replace(".", "%2E")


def path_of(*uids: str) -> str:
    """The path of a study, a series or an instance."""
    return "/".join(map(_name, uids)) + ".dcm" * (len(uids) == len(_LEVELS))


def uids_of(path: str) -> tuple[str, ...]:
    """The UIDs in the path of a study, a series or an instance."""
    names = path.removesuffix(".dcm").split("/") if path.count("/") == 2 else path.split("/")
    return tuple(unquote(name) for name in names if name)


def conditions_of(path: str) -> list[Condition]:
    """The tests that choose the study and the series of a path."""
    return [Condition(level, "=", (uid,), "UI") for level, uid in zip((STUDY, SERIES), uids_of(path), strict=False)]
