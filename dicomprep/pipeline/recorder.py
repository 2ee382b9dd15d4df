"""Entering outcomes in the cache: new rows, changed files, duplicates and skips."""

from functools import cached_property

from dicomprep.cache.records import ARCHIVE, Record
from dicomprep.cache.schema import NO_SHARD, RULES
from dicomprep.cache.writer import CacheWriter
from dicomprep.errors import Skip
from dicomprep.glossary import PASSING
from dicomprep.pipeline.ledger import Ledger, settings_of
from dicomprep.pipeline.report import Report
from dicomprep.pipeline.workers.jobs import Job, Outcome
from dicomprep.pipeline.workers.staged import StagedPlanes
from dicomprep.sources.items import Item, Key


class Recorder:
    """Enters outcomes in the cache and counts them in the report. Between calls of `reopen`, each file comes once."""

    def __init__(self, writer: CacheWriter, job: Job, report: Report) -> None:
        self._writer = writer
        self._job = job
        self._report = report
        self._settings = settings_of(job)
        self._first_shard = writer.manifest.next_shard
        self._proven: set[Key] = set()  # members of archives whose bytes matched their known digest
        self.ledger = Ledger(writer.before.files, job)
        self.staged = StagedPlanes(writer, job.adopt)
        self.recorded = 0  #: file records, in the whole run
        self._recorded_at_opening = 0
        self.renewed: set[Key] = set()  #: files that an earlier release had read
        self.reused: list[str] = []  #: paths that now hold another patient

    def reopen(self) -> None:
        """Commit, so that the ledger shows all that was recorded, and files can be recorded again."""
        if self.recorded > self._recorded_at_opening:
            self._writer.checkpoint()
            self.ledger = Ledger(self._writer.before.files, self._job)
            vars(self).pop("kept", None)
            self._recorded_at_opening = self.recorded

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
            self._proven.update([item.key] if item.depth else [])
            return
        if old and old["rules"] != RULES and not (outcome.skip and outcome.skip.reason in PASSING):
            self.renewed.add(item.key)
        rows = old["rows"] if old else []
        if rows and not outcome.skip and self._is_replaced(rows, outcome.records):
            self._forget(old)
            self._report.changed += 1
            self._report.reused += 1
            self.reused.append(item.path)
            for row in rows:
                self._writer.retire_row(self._old_row(row))
            old = None
            rows = []
        entry = {
            "source": item.source,
            "path": item.path,
            "size": item.size,
            "stamp": item.stamp,
            "rows": rows,
            "digest": outcome.digest.value,
            "pixels_start": outcome.digest.pixels_start,
            "pixels_end": outcome.digest.pixels_end,
            "identity": outcome.identity,
            "rules": RULES,
        }
        if outcome.skip:
            self._skip(entry, old, outcome.skip)
        elif not rows and (original := self.kept.get(outcome.identity)) is not None:
            self._skip(entry | {"duplicate_of": original}, old, Skip("duplicate", f"a copy of row {original}"))
        else:
            self._forget(old)
            self._keep(entry, outcome.records)

    def withdraw_members(self, archive: Item) -> None:
        """Take back what was read from an archive that turned out to be corrupt."""
        self.reopen()
        for key in self.ledger.members(archive.key):
            old = self.ledger.record(key)
            if (
                not old
                or key in self._proven
                or old["stamp"] != archive.stamp
                or old["reason"] not in (None, "duplicate")
            ):
                continue
            self._forget(old)
            rows = [self._old_row(row) for row in old["rows"]]
            for record in rows:
                self._writer.retire_row(record)
            counted = [record for record in rows if record["shard"] >= self._first_shard]
            for record in counted:
                self._report.note_images(record, -1)
            self._report.files -= bool(counted)
            self._report.bytes_out -= len(counted) * self.staged.plane_bytes
            self._put(old | {"reason": "damaged", "detail": "its archive is corrupt", "duplicate_of": None})
        self.reopen()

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
            same = entry["stamp"] and (old["size"], old["stamp"]) == (entry["size"], entry["stamp"])
            unseen = skip.reason in PASSING and not entry["stamp"]
            if unseen or (same and (old["rules"] == RULES or skip.reason in PASSING)):
                return  # as far as is known, its planes are still right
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
                first = int(self._writer.before.identities[old["row"]])  # the row keeps its identity
                record["first_checksum"] = None if first == record["checksum"] else first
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

    def _is_replaced(self, rows: list[int], records: list[Record]) -> bool:
        """Whether a file now holds another patient's image. The same pixels under a corrected ID are the same image."""
        if not _is_another_patient(self._old_row(rows[0]), records[0]):
            return False
        pairs = zip(rows, records, strict=False)
        return any(self._old_row(row)["checksum"] != record["checksum"] for row, record in pairs)

    def _forget(self, old: Record | None) -> None:
        """The file no longer stands for what it held."""
        if old and old["reason"] is None and self.kept.get(old["identity"]) == old["rows"][0]:
            del self.kept[old["identity"]]

    def _old_row(self, row: int) -> Record:
        return self._writer.before.index.slice(row, 1).to_pylist()[0]

    def _put(self, entry: Record) -> None:
        self._writer.put_file(entry)
        self.recorded += 1


def _is_another_patient(old: Record, new: Record) -> bool:
    """Where anonymising has removed both IDs, another study counts as another patient."""
    name = "patient_id" if old["patient_id"] or new.get("patient_id") else "study_uid"
    if old["sop_uid"] and old["sop_uid"] == new.get("sop_uid") and not (old[name] and new.get(name)):
        return False  # one image, from which an ID was removed
    issuers = {old["issuer"], new.get("issuer")} - {None}
    return old[name] != new.get(name) or len(issuers) > 1
