"""One ingest, from the listing to the last commit."""

import shutil
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from dicomprep.cache import tables
from dicomprep.cache.shards import plane_bytes
from dicomprep.cache.writer import CacheWriter
from dicomprep.pipeline import finder
from dicomprep.pipeline.ledger import Key
from dicomprep.pipeline.progress import Progress
from dicomprep.pipeline.recorder import Recorder
from dicomprep.pipeline.report import Report
from dicomprep.pipeline.survey import SurveyNotes
from dicomprep.pipeline.workers.jobs import Job, Outcome
from dicomprep.pipeline.workers.pools import Pool
from dicomprep.sources.archives import Unpacker
from dicomprep.sources.items import Item
from dicomprep.sources.listing import Lister
from dicomprep.sources.picks import Pick
from dicomprep.text import byte_size, count

FIRST_COMMIT = 1.0
COMMIT_EVERY = 10.0  # seconds; the gap doubles from one to the other


class Run:
    def __init__(self, writer: CacheWriter, job: Job, pool: Pool, progress: Progress, report: Report) -> None:
        self._writer = writer
        self._job = job
        self._pool = pool
        self._progress = progress
        self._report = report
        self._recorder = Recorder(writer, job, report)
        self._unpacker = Unpacker(job.limits, job.storage_options, job.staging, self._is_wanted)
        self._seen: set[Key] = set()
        self._notes = SurveyNotes(writer.folder)
        self._could_be_faster = self._committed = 0
        self._whole = True  # false while a file is half recorded, when nothing may be committed
        self._warned = False
        self._gap = FIRST_COMMIT
        self._commit_at = time.monotonic() + self._gap

    def __call__(self, picks: Sequence[Pick]) -> None:
        try:
            self._ingest(picks)
        except KeyboardInterrupt:
            if self._whole:
                self._writer.commit()
            self._notes.save()
            raise
        finally:
            self._recorder.staged.move_to(None)

    def _ingest(self, picks: Sequence[Pick]) -> None:
        writer = self._writer
        ledger = self._recorder.ledger
        roots = list(dict.fromkeys(pick.root for pick in picks))
        numbers = finder.number_sources(roots, writer.manifest.sources, ledger, self._job)
        lister = Lister(self._job.storage_options, avoid=writer.folder)
        listed = (item for pick in picks for item in lister.list(numbers[pick.root], pick))
        pending = deque(filter(self._is_wanted, finder.under_known_keys(listed, writer.manifest.sources, ledger)))
        images = sum(item.skip is None and not item.cached for item in pending)
        self._check_space(images * plane_bytes(self._job.recipe))
        self._progress.start("Reading", sum(item.weight for item in pending))
        for members in self._unpacker.rounds(pending.popleft() for _ in range(len(pending))):
            self._convert(members)

        walked = {numbers[pick.root] for pick in picks if not pick.path}
        vanished = {key for key in ledger.failures - self._seen if key[0] in walked}
        forget = {key for key in vanished if not (ledger.record(key) or {})["rows"]}
        self._seen.clear()
        forget |= self._revive_duplicates()
        self._whole = False
        if forget or self._recorder.recorded or not writer.manifest.compact:
            self._report.flags["uid-conflict"] = writer.compact(forget)
        elif writer.manifest != writer.before.manifest:
            writer.commit()
        self._notes.discard()
        self._advise()

    def _is_wanted(self, item: Item) -> bool:
        if item.key in self._seen:
            return False
        self._seen.add(item.key)
        if self._recorder.ledger.is_done(item):
            self._recorder.count_known(self._recorder.ledger.reason(item.key))
            return False
        if not self._progress.total:
            self._progress.advance(0)
        return True

    def _convert(self, items: Iterable[Item]) -> None:
        if self._job.recipe.scope == "series":
            items = self._with_stack_ranges(items)
        for item, outcome in self._map("convert", items):
            self._record(item, outcome)

    def _map(self, task: str, items: Iterable[Item]) -> Iterator[tuple[Item, Outcome]]:
        return self._pool.map(self._job, task, items, self._idle)

    def _idle(self) -> None:
        tables.warm_up()  # the first wait is for the workers to start
        self._tick()

    def _record(self, item: Item, outcome: Outcome) -> None:
        if self._unpacker.sets_aside(item, outcome):
            return
        self._whole = False
        self._recorder.record(item, outcome)
        self._whole = True
        item.release()
        self._report.bytes_in += item.weight
        self._could_be_faster += outcome.could_be_faster
        self._progress.advance(item.weight)
        self._tick()

    def _tick(self) -> None:
        self._progress.draw()
        if time.monotonic() < self._commit_at:
            return
        self._notes.save()
        if self._committed == self._recorder.recorded:
            self._commit_at = time.monotonic() + FIRST_COMMIT
            return
        self._whole = False
        self._writer.commit()
        self._whole = True
        self._committed = self._recorder.recorded
        self._gap = min(2 * self._gap, COMMIT_EVERY)
        self._commit_at = time.monotonic() + self._gap
        if done := self._progress.done:
            self._check_space(self._report.bytes_out * (self._progress.total - done) // done)

    def _with_stack_ranges(self, items: Iterable[Item]) -> Iterator[Item]:
        """New slices move their stack's range, so its cached slices are rendered again, and first."""
        from dicomprep.pipeline.series import with_ranges

        total = self._progress.total
        self._progress.start("Grouping", total)
        surveyed = self._survey(items)
        uids = {uid for _, uid in surveyed if uid}
        known = {item.key for item, _ in surveyed}
        siblings: set[Key] = set()
        if uids:
            self._restart_recorder()
            index = self._writer.before.columns("source", "path", "series_uid")
            rows = zip(*(column.to_pylist() for column in index.columns), strict=True)
            siblings = {(source, path) for source, path, uid in rows if uid in uids} - known
        found = self._survey(self._find(siblings))
        if lost := siblings - {item.key for item, _ in found}:
            warnings.warn(
                f"Some series have changed, but {count(len(lost), 'cached file')} of theirs can't be found, such as "
                f"{min(lost)[1]}. Those rows keep their old range, so their stacks now have two scales.",
                stacklevel=2,
            )
        surveyed = found + surveyed
        self._report.unchanged = max(self._report.unchanged - len(found), 0)  # they are counted again
        self._progress.start("Reading", sum(item.weight for item, _ in surveyed))
        return with_ranges(surveyed, partial(self._map, "measure"), self._job.recipe)

    def _survey(self, items: Iterable[Item]) -> list[tuple[Item, str | None]]:
        """The items that need converting, in their order, each with its series."""
        surveyed: dict[Key, tuple[Item, str | None]] = {}

        def keep(item: Item, uid: str | None) -> None:
            if item.data is not None:
                item.spool(self._job.staging, item.data)
            item.known_digest = None
            surveyed[item.key] = (item, uid)
            self._progress.advance(item.weight)

        def unknown() -> Iterator[Item]:
            for item in items:
                if item in self._notes:
                    keep(item, self._notes[item])
                else:
                    surveyed[item.key] = item, None  # holds its place
                    yield item

        for item, outcome in self._map("survey", unknown()):
            if outcome.unchanged or (outcome.skip and not item.skip):
                del surveyed[item.key]
                self._record(item, outcome)
            else:
                keep(item, uid := outcome.records[0].get("series_uid") if outcome.records else None)
                if outcome.records:
                    self._notes.add(item, uid)
                self._tick()
        return list(surveyed.values())

    def _find(self, keys: set[Key]) -> Iterator[Item]:
        for item in finder.find(keys, self._writer.manifest.sources, self._job):
            item.cached = True
            yield item

    def _restart_recorder(self) -> None:
        """Let a file that this run has recorded be recorded again."""
        if self._recorder.recorded:
            self._recorder.staged.move_to(None)
            self._whole = False
            self._writer.checkpoint()
            self._recorder = Recorder(self._writer, self._job, self._report)
            self._whole = True
            self._committed = 0

    def _revive_duplicates(self) -> set[Key]:
        """Read the copies again whose original has changed. Returns those that are no longer there."""
        if self._report.changed:
            self._restart_recorder()
        recorder = self._recorder
        orphans = {key for key, identity, row in recorder.ledger.duplicates() if recorder.kept.get(identity) != row}
        if not orphans:
            return orphans
        self._restart_recorder()
        self._report.skipped["duplicate"] -= min(len(orphans), self._report.skipped["duplicate"])

        def found() -> Iterator[Item]:
            for item in self._find(set(orphans)):
                orphans.discard(item.key)
                yield item

        self._convert(found())
        return orphans

    def _check_space(self, needed: int) -> None:
        self._warned = self._warned or warn_of_space(self._writer.folder, needed)

    def _advise(self) -> None:
        report = self._report
        report.skipped = +report.skipped
        report.flags = +report.flags
        if 4 * self._could_be_faster >= report.files > 0:
            report.advice.append(
                f"--decode fast would speed up {count(self._could_be_faster, 'file')} in JPEG 2000 several "
                "times over, at a small cost in accuracy."
            )


def warn_of_space(folder: Path, needed: int) -> bool:
    """Warn if `needed` more bytes won't fit in `folder`, which need not exist yet. Returns whether it did."""
    free = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
    if needed > free:
        warnings.warn(
            f"The disk of {folder} looks too small: the cache needs about {byte_size(needed)} more, and "
            f"{byte_size(free)} is free. Make room, or choose a smaller size or another disk.",
            stacklevel=2,
        )
    return needed > free
