"""One ingest, from the listing to the last commit."""

import warnings
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from importlib import import_module
from itertools import islice

from dicomprep.cache import tables
from dicomprep.cache.shards import plane_bytes
from dicomprep.cache.writer import CacheWriter
from dicomprep.pipeline import duplicates, finder
from dicomprep.pipeline.committing import Committer
from dicomprep.pipeline.progress import Progress
from dicomprep.pipeline.recorder import Recorder
from dicomprep.pipeline.report import Report
from dicomprep.pipeline.series import survey
from dicomprep.pipeline.series.notes import SurveyNotes
from dicomprep.pipeline.workers.jobs import Job, Outcome
from dicomprep.pipeline.workers.pools import Pool
from dicomprep.sources.archives import Unpacker
from dicomprep.sources.items import Item, Key
from dicomprep.sources.listing import Lister
from dicomprep.sources.members import UNSOUND
from dicomprep.sources.picks import Pick
from dicomprep.text import count, printable

_MANY = 256  # new files, from which the pool warms up while the listing goes on


class Run:
    """Lists the sources, has the workers read what is new, and records what comes of it."""

    def __init__(self, writer: CacheWriter, job: Job, pool: Pool, progress: Progress, report: Report) -> None:
        self._writer = writer
        self._job = job
        self._pool = pool
        self._progress = progress
        self._report = report
        self._recorder = Recorder(writer, job, report)
        self._committer = Committer(writer)
        elsewhere = self._unpack_on_a_worker if job.adopt else None
        self._unpacker = Unpacker(job.limits, job.access, job.staging, self._is_wanted, elsewhere)
        self._notes = SurveyNotes(writer.folder)
        self._seen: set[Key] = set()
        self._faster_decodes: Counter[str | None] = Counter()

    def __call__(self, picks: Sequence[Pick]) -> None:
        try:
            self._ingest(picks)
        except KeyboardInterrupt:
            self._committer.save_what_is_whole()
            self._notes.save()
            raise
        finally:
            self._recorder.staged.move_to(None)

    def _ingest(self, picks: Sequence[Pick]) -> None:
        writer = self._writer
        ledger = self._recorder.ledger
        sources = writer.manifest.sources
        sources[:] = map(self._job.access.admit, sources)
        numbers = finder.number_sources(list(dict.fromkeys(pick.root for pick in picks)), sources, ledger, self._job)
        lister = Lister(self._job.access, avoid=writer.folder)
        listed = (item for pick in picks for item in lister.list(numbers[pick.root], pick))
        wanted = filter(self._is_wanted, finder.under_known_keys(listed, sources, ledger))
        pending = deque(islice(wanted, _MANY))
        if len(pending) == _MANY:
            self._pool.warm_up()
        pending.extend(wanted)
        images = sum(item.skip is None and not item.cached for item in pending)
        self._committer.expect(images * plane_bytes(self._job.recipe))
        self._progress.start("Reading", sum(item.weight for item in pending))
        for members in self._unpacker.rounds(pending.popleft() for _ in range(len(pending))):
            self._convert(members)

        walked = {numbers[pick.root] for pick in picks if not pick.path}
        vanished = {key for key in ledger.failures - self._seen if key[0] in walked}
        forget = {key for key in vanished if not (ledger.record(key) or {})["rows"]}
        outdated = set(ledger.outdated()) - self._recorder.renewed
        untagged = self._add_tags(ledger.untagged() - self._seen) if self._job.tags else set()
        self._seen.clear()
        forget |= self._revive_duplicates()
        with self._committer:
            if forget or self._recorder.recorded or not writer.manifest.compact:
                self._report.flags["uid-conflict"] = writer.compact(forget)
            elif writer.manifest != writer.before.manifest:
                writer.commit()
        self._notes.discard()
        self._advise(len(outdated))
        if untagged:
            warnings.warn(
                printable(f"The new tags are unknown for {count(len(untagged), 'cached file')} that can't be found, ")
                + printable(f"such as {min(untagged)[1]}. Their rows have nulls, which no filter takes for an answer."),
                stacklevel=2,
            )

    def _add_tags(self, files: set[Key]) -> set[Key]:
        """Read cached files for new tags, though this run didn't list them. Returns those that are gone."""
        found = set()

        def noted() -> Iterator[Item]:
            for item in finder.find(files, self._writer.manifest.sources, self._job):
                found.add(item.key)
                yield item

        if files:
            self._convert(noted())
        return files - found

    def _is_wanted(self, item: Item) -> bool:
        if item.key in self._seen:
            return False
        self._seen.add(item.key)
        if self._recorder.ledger.is_done(item):
            if not item.missing:
                self._recorder.count_known(self._recorder.ledger.reason(item.key))
            return False
        if not self._progress.total:
            self._progress.advance(0)
        return True

    def _map(self, task: str, items: Iterable[Item]) -> Iterator[tuple[Item, Outcome]]:
        return self._pool.map(self._job, task, items, self._idle)

    def _unpack_on_a_worker(self, archive: Item) -> list[Item]:
        ((_, outcome),) = self._map("unpack", [archive])
        if outcome.skip:
            raise outcome.skip
        return outcome.members

    def _convert(self, items: Iterable[Item]) -> None:
        if self._job.recipe.scope == "series":
            items = self._with_stack_ranges(items)
        for item, outcome in self._map("convert", items):
            self._record(item, outcome)

    def _record(self, item: Item, outcome: Outcome) -> None:
        if self._unpacker.sets_aside(item, outcome.skip):
            return
        with self._committer:
            if outcome.skip and outcome.skip.detail.startswith(UNSOUND) and not item.weight:
                self._recorder.withdraw_members(item)
            self._recorder.record(item, outcome)
        item.release()
        self._report.bytes_in += item.weight
        self._faster_decodes[outcome.faster_decode] += 1
        self._advance(item)

    def _advance(self, item: Item) -> None:
        self._progress.advance(item.weight)
        self._tick()

    def _idle(self) -> None:
        tables.warm_up()  # the first wait is for the workers to start
        import_module("pyarrow.compute")  # which the last commit would otherwise load while they all wait
        self._progress.draw()
        self._tick()

    def _tick(self) -> None:
        if self._committer.is_due:
            self._notes.save()
            self._committer.commit(self._recorder.recorded)
            if done := self._progress.done:
                self._committer.expect(self._report.bytes_out * (self._progress.total - done) // done)

    def _reopen(self) -> None:
        with self._committer:
            self._recorder.reopen()

    def _with_stack_ranges(self, items: Iterable[Item]) -> Iterator[Item]:
        """New slices move their stack's range, so its cached slices are rendered again, and first."""
        from dicomprep.pipeline.series.ranges import with_ranges  # only now, since it loads numba

        self._progress.start("Grouping", self._progress.total)
        surveyor = survey.Surveyor(self._job, self._notes, partial(self._map, "survey"), self._record, self._advance)
        surveyed = surveyor.survey(items)
        lost = []
        if any(uid for _, uid in surveyed):
            self._reopen()
            siblings = survey.cached_siblings(surveyed, self._writer.before)
            found = surveyor.survey(finder.find(siblings, self._writer.manifest.sources, self._job))
            lost = survey.records_of(siblings - {item.key for item, _ in found}, self._writer.before)
            self._report.unchanged = max(self._report.unchanged - len(found), 0)  # they are counted again
            surveyed = found + surveyed
        self._progress.start("Reading", sum(item.weight for item, _ in surveyed))
        return with_ranges(surveyed, lost, partial(self._map, "measure"), self._job.recipe)

    def _revive_duplicates(self) -> set[Key]:
        """Read the copies again whose original has changed. Returns those that are no longer there."""
        if self._report.changed:
            self._reopen()
        if not (orphans := duplicates.orphans(self._recorder)):
            return orphans
        self._reopen()
        self._report.skipped["duplicate"] -= min(len(orphans), self._report.skipped["duplicate"])
        return duplicates.revive(orphans, self._writer.manifest.sources, self._job, self._convert)

    def _advise(self, outdated: int) -> None:
        report = self._report
        report.drop_zeros()
        helped = self._faster_decodes["fast"] + self._faster_decodes["faster"]
        if 4 * helped >= report.files > 0:
            setting = "faster" if self._faster_decodes["faster"] else "fast"
            report.advice.append(
                f"--decode {setting} would speed up {count(helped, 'file')} in JPEG 2000 several "
                "times over, at a small cost in accuracy."
            )
        if outdated:
            report.advice.append(
                f"An earlier release read {count(outdated, 'file')} of this cache. `dicomprep verify` says which rows "
                "would now come out differently, and this command with --renew reads them again."
            )
        if reused := self._recorder.reused:
            warnings.warn(
                printable(
                    f"Another patient is now in {count(len(reused), 'file')} of this cache, such as {reused[0]}. "
                    "Their old rows are stale, and the new images have new rows."
                ),
                stacklevel=2,
            )
