"""Entering outcomes in the cache: new rows, changed files, duplicates and skips."""

import os
from functools import cached_property
from typing import IO, Any

from dicomprep.cache.manifest import Part
from dicomprep.cache.schema import ARCHIVE, NO_SHARD
from dicomprep.cache.shards import HEADER_BYTES, plane_bytes
from dicomprep.cache.writer import CacheWriter
from dicomprep.errors import Skip
from dicomprep.pipeline.ledger import Ledger, settings_of
from dicomprep.pipeline.report import Report
from dicomprep.pipeline.workers.jobs import Job, Outcome
from dicomprep.sources.items import Item

Record = dict[str, Any]


class Recorder:
    """Records each file at most once; for a second go, checkpoint the writer and make a new recorder."""

    def __init__(self, writer: CacheWriter, job: Job, report: Report) -> None:
        self._writer = writer
        self._job = job
        self._report = report
        self._settings = settings_of(job)
        self._before = writer.before
        self.ledger = Ledger(self._before.files, job)
        self.staged = StagedPlanes(writer, job.adopt)
        self.recorded = 0

    @cached_property
    def kept(self) -> dict[int, int]:
        """The first row of each cached image, by its identity."""
        return self.ledger.kept()

    def record(self, item: Item, outcome: Outcome) -> None:
        old = self.ledger.record(item.key)
        self.staged.move_to(outcome.staged)
        if old and outcome.unchanged:
            self._put(old | {"stamp": item.stamp})
            self.count_known(old["reason"])
            return
        rows = old["rows"] if old else []
        entry = {
            "source": item.source,
            "path": item.path,
            "size": item.size,
            "stamp": item.stamp,
            "rows": rows,
        }
        entry |= {"digest": outcome.digest, "identity": outcome.identity}
        if outcome.skip:
            self._skip(entry, old, outcome.skip)
        elif not rows and (original := self.kept.get(outcome.identity)) is not None:
            self._skip(entry | {"duplicate_of": original}, old, Skip("duplicate", f"a copy of row {original}"))
        else:
            self._forget(old)
            self._keep(entry, outcome.records)

    def count_known(self, reason: str | None) -> None:
        """Count a file whose record still holds."""
        if reason in (None, ARCHIVE):
            self._report.unchanged += 1
        else:
            self._report.skipped[reason] += 1

    def _skip(self, entry: Record, old: Record | None, skip: Skip) -> None:
        detail = skip.detail.encode(errors="backslashreplace").decode()
        if skip.reason != ARCHIVE:
            self._report.note_skip(entry["path"], skip.reason, detail)
        if old and old["reason"] is None:
            if (old["size"], old["stamp"]) == (entry["size"], entry["stamp"]):
                return  # it was only read again, and its planes are still right
            self._forget(old)
            self._report.changed += 1
            for row in old["rows"]:
                self._writer.retire_row(self._old_row(row))
        entry |= {"reason": skip.reason, "detail": detail, "settings": self._settings.get(skip.reason, 0)}
        if old is None or old | entry != old:
            self._put(entry)

    def _keep(self, entry: Record, records: list[Record]) -> None:
        old_rows = entry["rows"]
        report = self._report
        rows = []
        written = 0
        for frame, record in enumerate(records):
            old = self._old_row(old_rows[frame]) if frame < len(old_rows) else None
            record.update(source=entry["source"], path=entry["path"], revision=0)
            record["row"] = old["row"] if old else self._writer.new_row()
            if old:
                record["revision"] = old["revision"] + (old["checksum"] != record["checksum"])
            if old and old["checksum"] == record["checksum"] and old["shard"] != NO_SHARD:
                record["shard"] = old["shard"]
                record["slot"] = old["slot"]
            else:
                record["shard"], record["slot"] = self.staged.store(record["slot"])
                report.note_images(record)
                written += 1
            self._writer.put_row(record)
            rows.append(record["row"])
        for row in old_rows[len(rows) :]:
            self._writer.retire_row(self._old_row(row))
        self.kept.setdefault(entry["identity"], rows[0])
        self._put(entry | {"rows": rows + old_rows[len(rows) :], "settings": self._settings[None]})
        report.files += written > 0
        report.unchanged += written == 0
        report.changed += bool(old_rows and written)
        report.bytes_out += written * self.staged.plane_bytes

    def _forget(self, old: Record | None) -> None:
        """The file no longer stands for what it held."""
        if old and old["reason"] is None and self.kept.get(old["identity"]) == old["rows"][0]:
            del self.kept[old["identity"]]

    def _old_row(self, row: int) -> Record:
        return self._before.index.slice(row, 1).to_pylist()[0]

    def _put(self, entry: Record) -> None:
        self._writer.put_file(entry)
        self.recorded += 1


class StagedPlanes:
    """Moves planes from the file that a worker left for one batch into the cache."""

    def __init__(self, writer: CacheWriter, adopt: bool) -> None:
        self._writer = writer
        self._adopt = adopt
        self.plane_bytes = plane_bytes(writer.recipe)
        self._part: Part | None = None
        self._file: IO[bytes] | None = None
        self._shard: int | None = None

    def move_to(self, part: Part | None) -> None:
        """Be done with the last batch's file, if this is another."""
        if part == self._part:
            return
        if self._file:
            self._file.close()
        if self._part:
            (self._writer.staging / self._part.file).unlink(missing_ok=True)
        self._part = part
        self._file = None
        self._shard = None

    def read(self, slot: int) -> bytes:
        assert self._part is not None
        self._file = self._file or open(self._writer.staging / self._part.file, "rb", buffering=0)  # noqa: SIM115
        return os.pread(self._file.fileno(), self.plane_bytes, HEADER_BYTES + slot * self.plane_bytes)

    def store(self, slot: int) -> tuple[int, int]:
        """The shard and slot in the cache of a staged plane."""
        if not self._adopt:
            return self._writer.append_plane(self.read(slot))
        assert self._part is not None
        if self._shard is None:
            self._shard = self._writer.adopt_shard(self._part)
        return self._shard, slot
