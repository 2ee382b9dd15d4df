"""The file table during a run: what the cache remembers of each input file, and what becomes of it now.

It always shows the last commit together with the changes since. It says which files need reading, gives their planes
rows, settles duplicates, and at the end counts each file's final result for the report.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from dicomprep.cache import parquet
from dicomprep.cache.erasures import Patient, patient_hash
from dicomprep.cache.manifest import Part
from dicomprep.cache.parquet import NO_SHARD, RULES, absent_record, tags_hash
from dicomprep.cache.shards import checksum
from dicomprep.cache.writer import CacheWriter
from dicomprep.errors import Skip
from dicomprep.glossary import ARCHIVE, DELETED, ERASED, FAILURES, PASSING, Record
from dicomprep.pipeline.report import MOST_FAILURES, Failure, Report
from dicomprep.pipeline.staging import StagingReader
from dicomprep.pipeline.tasks import Convert, History, Job, Result
from dicomprep.readers.blob import Digest
from dicomprep.sources.archives import CorruptArchive
from dicomprep.sources.base import FileKey, SourceFile
from dicomprep.sources.listing import parents

_RETRIED = {*FAILURES, "link", ERASED, DELETED}
_NEW_FILE = History()
#: What a run made of a file, besides the reasons for skips. None stands for a file that the report doesn't count.
_WRITTEN = "written"
_UNCHANGED = "unchanged"


class _NewRows:
    """The index records of a group of files, until they are written together with their planes."""

    def __init__(self, writer: CacheWriter, staging: StagingReader) -> None:
        self._writer = writer
        self._staging = staging
        self._records: list[Record] = []
        self._runs: list[tuple[Part, list[Record]]] = []  # of records whose planes follow each other in a staged file

    def add(self, record: Record, staged: Part | None = None) -> None:
        """Add a record. With `staged`, its `slot` is one of that file, and its plane is yet to be stored."""
        self._records.append(record)
        if staged is None:
            return
        if self._runs and self._runs[-1][0] is staged and self._runs[-1][1][-1]["slot"] + 1 == record["slot"]:
            self._runs[-1][1].append(record)
        else:
            self._runs.append((staged, [record]))

    def write(self) -> None:
        for staged, run in self._runs:
            for record, place in zip(run, self._staging.store(staged, run[0]["slot"], len(run)), strict=True):
                record["shard"], record["slot"] = place
        self._writer.put_rows(self._records)
        self._records = []
        self._runs = []


class FileTable:
    """The input files of a cache that is being written."""

    def __init__(self, writer: CacheWriter, job: Job) -> None:
        self._writer = writer
        self._job = job
        self._first_row = writer.manifest.rows
        self._first_shard = writer.manifest.next_shard
        tags = tags_hash(job.tags)
        selection = checksum(ascii(tuple(job.selection)).encode())
        # By a record's reason, a hash of the settings that could change it. Other reasons hold for good.
        self._settings = {None: tags, "filtered": selection, "other-format": selection, ARCHIVE: tags ^ selection}
        # These columns are asked for each listed file, and Arrow would be too slow for that.
        table = writer.files.table()
        self._columns = {name: table[name].to_pylist() for name in ("reason", "size", "stamp", "settings", "rules")}
        keys = zip(table["source"].to_pylist(), table["path"].to_pylist(), strict=True)
        self._places: dict[FileKey, int] = dict(zip(keys, range(len(table)), strict=True))
        self._results: dict[FileKey, str | None] = {}
        self._failures: dict[FileKey, Failure] = {}
        self._changed: set[FileKey] = set()  # files whose rows of earlier runs got other pixels, or lost theirs
        self._proven: set[FileKey] = set()  # members of archives whose bytes matched their known digest
        self.forgotten: set[FileKey] = set()  #: files without rows whose records are to go
        self.reused: list[str] = []  #: paths that now hold another patient
        self.renamed: set[FileKey] = set()  #: files that have kept their rows under another Patient ID
        self._erased = writer.before.tokens()
        self._holders: set[FileKey] = set()  # after an erasure, the folders and archives whose files have got records
        # A worker's file may hold the planes of erased images, and then it can't become a shard as it is.
        self.staging = StagingReader(writer, job.adopt and not self._erased.tokens)
        self._rows = _NewRows(writer, self.staging)

    def __contains__(self, key: FileKey) -> bool:
        return key in self._places

    def record(self, key: FileKey) -> Record | None:
        """A file's present record, if it has one."""
        place = self._places.get(key)
        return None if place is None else self._writer.files[place]

    def _keys(self, *reasons: str | None) -> Iterator[tuple[FileKey, int]]:
        """The files with some reasons, each with its place in the table."""
        known = self._columns["reason"]
        return ((key, place) for key, place in self._places.items() if known[place] in reasons)

    # What is left to do

    def admit(self, file: SourceFile) -> bool:
        """Note that a file was listed. Returns whether it needs reading, which it doesn't if it was listed before."""
        key = file.key
        if key in self._results:
            return False
        self._results[key] = None
        if (place := self._places.get(key)) is None or file.is_bundle or not self._is_done(file, place):
            return True
        if not file.missing:
            self._count_known(key, place)
        return False

    def _is_done(self, file: SourceFile, place: int) -> bool:
        """Whether a file's record holds for certain, so that the file need not be opened."""
        reason = self._columns["reason"][place]
        if file.missing:  # a file that is gone keeps its rows
            return reason not in _RETRIED
        if self._columns["stamp"][place] != file.stamp or not (file.stamp or file.skip):  # a stamp of 0 tells nothing
            return False
        if reason == "damaged" and self._columns["size"][place] == file.size:
            return bool(self._writer.files[place]["corrupt_archive"])
        return self._may_hold(file, place)

    def _may_hold(self, file: SourceFile, place: int) -> bool:
        """Whether a file's record holds if its bytes are the same."""
        columns = self._columns
        reason = columns["reason"][place]
        return (
            reason not in _RETRIED
            and columns["settings"][place] == self._settings.get(reason, 0)
            and columns["size"][place] == (file.size or 0)
            and (columns["rules"][place] == RULES or not (self._job.renew or reason == "not-dicom"))
            and not (reason == ARCHIVE and file.key in self._holders_of_failures)
        )

    @cached_property
    def _holders_of_failures(self) -> set[FileKey]:
        return {(source, parent) for (source, path), _ in self._keys(*FAILURES) for parent in parents(path)}

    @cached_property
    def _by_folder(self) -> dict[FileKey, list[str]]:
        """The paths of the files that earlier runs have met and that weren't deleted, by their folder or bundle."""
        paths = defaultdict(list)
        for (source, path), place in self._places.items():
            if self._columns["reason"][place] != DELETED:
                paths[source, path.rpartition("/")[0]].append(path)
        return dict(paths)

    def members_of(self, bundle: SourceFile) -> dict[str, bool]:
        """By path, the files that the cache has of a bundle, and whether each is up to date."""
        files = (SourceFile(bundle.source, path, stamp=bundle.stamp) for path in self._by_folder.get(bundle.key, ()))
        return {file.path: self._is_done(file, self._places[file.key]) for file in files}

    def has_changed(self, bundle: SourceFile) -> bool:
        """Whether any file that the cache has of a bundle was read under another stamp."""
        places = (self._places[bundle.source.number, path] for path in self._by_folder.get(bundle.key, ()))
        return any(self._columns["stamp"][place] != bundle.stamp for place in places)

    def unlisted_bundles(self, source: int, starts: Collection[str]) -> dict[str, int]:
        """The cached bundles at or under some paths that this run's listing lacked, each with one of its rows."""
        rows = {}
        for (number, bundle), paths in self._by_folder.items():
            holders = [bundle, *parents(bundle)]
            is_listed = any((source, path) in self._results for path in holders)
            if number == source and any(path in starts for path in (*holders, "")) and not is_listed:
                cached = (path for path in paths if self._columns["reason"][self._places[source, path]] is None)
                if path := next(cached, None):
                    rows[bundle] = self._writer.files[self._places[source, path]]["rows"][0]
        return rows

    def filtered_files(self, detail: str) -> list[FileKey]:
        """The files that one filter has left out."""
        details = self._writer.files.table()["detail"].to_pylist()
        return [key for key, place in self._keys("filtered") if details[place] == detail]

    def task(self, file: SourceFile, again: bool = False) -> Convert:
        """The task of converting a file. With `again`, that is done even if it hasn't changed."""
        if (place := self._places.get(file.key)) is None:
            return Convert(file, _NEW_FILE)
        old = self._writer.files[place]
        digest = digest_of(old) if old["reason"] in (None, "duplicate") else None
        has_rows = again or old["reason"] is None or bool(old["rows"])
        return Convert(file, History(has_rows, digest, not again and self._may_hold(file, place)))

    def unlisted_without_tags(self) -> set[FileKey]:
        """The cached files that this run didn't list, and that were read before some tags were asked for."""
        settings = self._columns["settings"]
        stale = (key for key, place in self._keys(None) if settings[place] != self._settings[None])
        return {key for key in stale if key not in self._results}

    def vanished_failures(self, sources: Collection[int]) -> set[FileKey]:
        """The failed files without rows that a whole listing of some sources didn't find any more."""
        unlisted = (pair for pair in self._keys(*FAILURES) if pair[0][0] in sources and pair[0] not in self._results)
        return {key for key, place in unlisted if not self._writer.files[place]["rows"]}

    def of_erased_patients(self) -> set[FileKey]:
        """The files without rows that had a record already when they turned out to be of an erased patient."""
        return {key for key, place in self._keys(ERASED) if not self._writer.files[place]["rows"]}

    def orphans(self) -> set[FileKey]:
        """The files that were dropped as copies of a row which now holds something else. They alone have that image."""
        places = dict(self._keys("duplicate"))
        if not places:
            return set()
        copies = self._writer.files.table().select(["identity", "duplicate_of"]).take(list(places.values())).to_pylist()
        pairs = zip(places, copies, strict=True)
        return {key for key, copy in pairs if self._originals.get(copy["identity"]) != copy["duplicate_of"]}

    def cached_digests(self, sources: Collection[int]) -> Iterator[tuple[FileKey, int, Digest]]:
        """The size and the digest of each cached file of some sources."""
        places = {key: place for key, place in self._keys(None) if key[0] in sources}
        table = self._writer.files.table().select(["size", "digest", "pixels_start", "pixels_end"])
        for key, record in zip(places, table.take(list(places.values())).to_pylist() if places else (), strict=True):
            yield key, record["size"], digest_of(record)

    def rows_of_series(self, uids: Collection[str]) -> list[Record]:
        """The index records of some series."""
        index = self._writer.index()
        rows = [row for row, uid in enumerate(index["series_uid"].to_pylist()) if uid in uids]
        return index.take(rows).to_pylist() if rows else []

    def count_outdated(self) -> int:
        """How many cached files were last read under earlier rules."""
        return sum(self._columns["rules"][place] != RULES for _, place in self._keys(None))

    @cached_property
    def _originals(self) -> dict[int, int]:
        """The first row of each cached image, by the hash of its content. Entering a file keeps it up to date."""
        table = self._writer.files.table()
        contents = table["identity"].to_pylist()
        rows = table["rows"].to_pylist()
        return {contents[place]: rows[place][0] for _, place in self._keys(None)}

    # Entering results

    def enter(self, group: Iterable[tuple[SourceFile, Result]]) -> None:
        """Enter what came of some files. Each gets its verdict in turn, and then all their rows are written at once."""
        for file, result in group:
            if isinstance(result.skip, CorruptArchive) and file.skip and not file.weight:
                self._rows.write()
                self._withdraw_members(file)
            self._enter(file, result)
        self._rows.write()

    def _enter(self, file: SourceFile, result: Result) -> None:
        """A file gets new rows or changes its old ones, or is a duplicate, or is skipped."""
        key = file.key
        old = self.record(key)
        if old and result.unchanged:
            self._put(key, old | {"stamp": file.stamp})
            self._count_known(key, self._places[key])
            if file.source.depth:
                self._proven.add(key)
            return
        if old and old["rows"] and not result.skip and self._shows_another_patient(old["rows"], result.records):
            self._retire(key, old)
            self.reused.append(file.path)
            old = None
        erased = self._erased_frames(file, old, result.records) if self._erased.tokens else set()
        if erased and len(erased) == len(result.records):
            result = Result(Skip(ERASED, "its image was erased"))
        entry = {
            "source": key[0],
            "path": file.path,
            "reason": None,
            "size": file.size or 0,
            "stamp": file.stamp,
            "rows": old["rows"] if old else [],
            "digest": result.digest.value,
            "pixels_start": result.digest.pixels_start,
            "pixels_end": result.digest.pixels_end,
            "identity": result.content,
            "rules": RULES,
        }
        entry |= result.about or {}
        if result.skip:
            self._enter_skip(key, entry, old, result.skip)
        elif not entry["rows"] and (original := self._originals.get(result.content)) is not None:
            entry["duplicate_of"] = original
            self._enter_skip(key, entry, old, Skip("duplicate", f"a copy of row {original}"))
        else:
            self._enter_rows(key, entry, old, result, erased)

    def enter_whole_bundle(self, bundle: SourceFile, paths: Collection[str]) -> None:
        """Note the paths of all files of a bundle, after the new ones were entered. Any others were deleted."""
        source = bundle.source.number
        for key in ((source, path) for path in paths):
            if key not in self._results and key in self._places:
                self._count_known(key, self._places[key])
        if bundle.source.tells_deletions:
            self.enter_deletions(bundle.key, kept=set(paths))
        own = ((source, path) for path in (bundle.path, *parents(bundle.path)))
        self.forgotten.update(key for key in own if key in self._places and not self._results.get(key))

    def enter_failed_bundle(self, bundle: SourceFile, failure: Skip) -> None:
        """Enter a bundle that didn't come whole. What earlier runs have cached of it stays, unless deleted."""
        if bundle.skip and bundle.skip.reason == ARCHIVE and bundle.source.tells_deletions:
            self.enter_deletions(bundle.key, kept=set(bundle.address))  # only a file has failed, so the list holds
        about = dict(bundle.about or {})
        patient_id = about.pop("patient_id", None)
        if patient_id and self._job.erased.tokens and self._job.erased.has_patient(Patient(patient_id)):
            self._count(bundle.key, ERASED)
            return
        self._enter(bundle, Result(failure, about | {"patient": patient_id and patient_hash(patient_id)}))

    def enter_deletions(self, bundle: FileKey, kept: Collection[str] = ()) -> None:
        """Enter that the files of a bundle were deleted, but for some. Should they come back, they get their rows."""
        for key in ((bundle[0], path) for path in self._by_folder.get(bundle, ()) if path not in kept):
            old = self._writer.files[self._places[key]]
            if old["rows"]:
                self._retire(key, old)
                self._put(key, old | {"reason": DELETED, "detail": "its source no longer has it", "settings": 0})
                self._count(key, DELETED)
            else:
                self.forgotten.add(key)

    def _erased_frames(self, file: SourceFile, old: Record | None, records: list[Record]) -> set[int]:
        """The frames of a file that would bring back what was erased. Those that the cache shows now would not."""
        rows = old["rows"] if old else []
        is_named = bool(records) and not records[0].get("patient_id") and self._names_an_erased_patient(file.key)
        return {
            frame
            for frame, record in enumerate(records)
            if (is_named or self._erased.has_image(record | {"path": file.path}))
            and (frame >= len(rows) or self._writer.row(rows[frame])["shard"] == NO_SHARD)
        }

    def _names_an_erased_patient(self, key: FileKey) -> bool:
        erased = self._job.erased
        return bool(erased.tokens) and erased.is_named_in(f"{self._writer.manifest.sources[key[0]]}/{key[1]}")

    def _may_record(self, key: FileKey, entry: Record) -> bool:
        """Whether a new file without rows is surely not of an erased patient, whom its path could name."""
        if entry["reason"] == ERASED:
            return False
        if not self._job.erased.tokens or key in self._holders:
            return True
        is_known = entry.get("patient") is not None or entry["reason"] == "duplicate"
        return is_known and not self._names_an_erased_patient(key)

    def _enter_skip(self, key: FileKey, entry: Record, old: Record | None, skip: Skip) -> None:
        detail = skip.detail.encode(errors="backslashreplace").decode()
        self._count(key, None if skip.reason == ARCHIVE else skip.reason, detail)
        if old and old["reason"] is None:
            same = entry["stamp"] and (old["size"], old["stamp"]) == (entry["size"], entry["stamp"])
            unseen = skip.reason in PASSING and not entry["stamp"]
            if unseen or (same and (old["rules"] == RULES or skip.reason in PASSING)):
                return  # as far as is known, its planes are still right
            self._retire(key, old)
        entry |= {"reason": skip.reason, "detail": detail, "settings": self._settings.get(skip.reason, 0)}
        entry["corrupt_archive"] = (isinstance(skip, CorruptArchive) and not entry["rows"]) or None
        is_new = old is None or old | entry != old
        if is_new and (key in self._places or self._may_record(key, entry)):
            self._put(key, entry)

    def _enter_rows(self, key: FileKey, entry: Record, old: Record | None, result: Result, erased: set[int]) -> None:
        """Give each frame its row. A frame that had one keeps it, and keeps its plane if that is the same."""
        writer = self._writer
        old_rows = entry["rows"]
        if old:
            self._forget_original(old)
        rows = []
        is_written = False
        for frame, record in enumerate(result.records):
            before = writer.row(old_rows[frame]) if frame < len(old_rows) else None
            if frame in erased:
                rows.append(before["row"] if before else writer.new_row())
                if not before:
                    self._rows.add(absent_record(rows[-1], record["checksum"], ERASED))
                continue
            record["source"], record["path"] = key
            record["row"] = before["row"] if before else writer.new_row()
            record["revision"] = 0
            if before:
                if before["source"] is not None and before["patient_id"] != record.get("patient_id"):
                    self.renamed.add(key)
                record["revision"] = before["revision"] + (before["checksum"] != record["checksum"])
                first = before["checksum"] if before["first_checksum"] is None else before["first_checksum"]
                record["first_checksum"] = None if first == record["checksum"] else first  # the row's identity
            if before and before["checksum"] == record["checksum"] and before["shard"] != NO_SHARD:
                record["shard"] = before["shard"]
                record["slot"] = before["slot"]
                self._rows.add(record)
            else:
                self._rows.add(record, result.staged)
                is_written = True
            rows.append(record["row"])
        for row in old_rows[len(rows) :]:
            writer.retire_row(row)
        self._originals.setdefault(entry["identity"], rows[0])
        entry["rows"] = rows + old_rows[len(rows) :]
        entry["settings"] = self._settings[None]
        self._put(key, entry)
        if is_written and rows[0] < self._first_row:
            self._changed.add(key)
        self._count(key, _WRITTEN if is_written or self._results.get(key) == _WRITTEN else _UNCHANGED)

    def _shows_another_patient(self, rows: list[int], records: list[Record]) -> bool:
        """Whether a file now holds another patient's image. The same pixels under a corrected ID are the same image."""
        described = (record for record in map(self._writer.row, rows) if record["source"] is not None)
        if (first := next(described, None)) is None or not _is_another_patient(first, records[0]):
            return False
        pairs = zip(rows, records, strict=False)
        return any(self._writer.row(row)["checksum"] != record["checksum"] for row, record in pairs)

    def _withdraw_members(self, archive: SourceFile) -> None:
        """Take back what was read from an archive that turned out to be corrupt."""
        prefix = archive.path + "/"
        members = [key for key, _ in self._keys(None, "duplicate") if key[1].startswith(prefix)]
        for key in members:
            old = self._writer.files[self._places[key]]
            if key[0] == archive.key[0] and key not in self._proven and old["stamp"] == archive.stamp:
                self._retire(key, old)
                self._put(key, old | {"reason": "damaged", "detail": "its archive is corrupt", "duplicate_of": None})
                self._count(key, None)

    def _retire(self, key: FileKey, old: Record) -> None:
        """Mark a file's rows as stale."""
        self._forget_original(old)
        for row in old["rows"]:
            self._writer.retire_row(row)
        if old["rows"] and old["rows"][0] < self._first_row:
            self._changed.add(key)

    def _forget_original(self, old: Record) -> None:
        """Let a copy of what a file held so far get rows of its own."""
        if old["reason"] is None and self._originals.get(old["identity"]) == old["rows"][0]:
            del self._originals[old["identity"]]

    def _put(self, key: FileKey, entry: Record) -> None:
        self._places[key] = len(self._writer.files)
        self._writer.files.extend([entry])
        if self._job.erased.tokens:
            self._holders.update((key[0], parent) for parent in parents(key[1]))
        for name, column in self._columns.items():
            column.append(entry[name])

    # The report

    def _count(self, key: FileKey, result: str | None, detail: str = "") -> None:
        self._results[key] = result
        if result in FAILURES and (len(self._failures) < MOST_FAILURES or key in self._failures):
            self._failures[key] = Failure(key[1], result, detail.partition("\n")[0])
        elif self._failures:
            self._failures.pop(key, None)

    def _count_known(self, key: FileKey, place: int) -> None:
        """Count a file whose record still holds."""
        reason = self._columns["reason"][place]
        detail = self._writer.files[place]["detail"] if reason in FAILURES else ""
        self._count(key, _UNCHANGED if reason in (None, ARCHIVE) else reason, detail)

    def fill_in(self, report: Report, forgotten: Collection[FileKey]) -> None:
        """Count the final result of each file, and the planes that the run has written."""
        counts = Counter(result for key, result in self._results.items() if result and key not in forgotten)
        report.files = counts.pop(_WRITTEN, 0)
        report.unchanged = counts.pop(_UNCHANGED, 0)
        report.skipped = counts
        report.failures = list(self._failures.values())
        report.changed = len(self._changed)
        report.reused = len(self.reused)
        report.rows = self._writer.manifest.rows
        if report.files:
            index = self._writer.index()
            counted = index.select(["modality", "source_height", "source_width", "flags", "window_rule"])
            report.count_planes(counted.filter(parquet.integers(index["shard"]) >= self._first_shard))
        report.bytes_out = report.images * self.staging.plane_bytes


def digest_of(record: Record) -> Digest:
    """The digest in a file's record."""
    return Digest(record["digest"], record["pixels_start"], record["pixels_end"])


def _is_another_patient(old: Record, new: Record) -> bool:
    """Where anonymising has removed both IDs, another study counts as another patient."""
    name = "patient_id" if old["patient_id"] or new.get("patient_id") else "study_uid"
    if old["sop_uid"] and old["sop_uid"] == new.get("sop_uid") and not (old[name] and new.get(name)):
        return False  # one image, from which an ID was removed
    issuers = {old["issuer"], new.get("issuer")} - {None}
    return old[name] != new.get(name) or len(issuers) > 1
