"""One ingest, from the listing to the last commit."""

import shutil
import time
import warnings
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib import import_module
from itertools import compress, islice
from pathlib import Path
from typing import TypeVar

from dicomprep import interrupts
from dicomprep.cache import parquet
from dicomprep.cache.parquet import NO_SHARD
from dicomprep.cache.shards import plane_bytes
from dicomprep.cache.writer import CacheWriter
from dicomprep.errors import DicomprepError
from dicomprep.glossary import Record
from dicomprep.pipeline import moves
from dicomprep.pipeline.file_table import FileTable
from dicomprep.pipeline.pool import Pool
from dicomprep.pipeline.progress import Progress
from dicomprep.pipeline.report import Report
from dicomprep.pipeline.stack_ranges import Surveyed, SurveyNotes, with_ranges
from dicomprep.pipeline.tasks import Convert, Job, Result, Survey, Task, Unpack
from dicomprep.pipeline.unmatched import unmatched_values
from dicomprep.pipeline.whole_bundles import WholeBundles
from dicomprep.sources.archives import Unpacker
from dicomprep.sources.base import FileKey, Location, SourceFile
from dicomprep.sources.listing import find_files, list_files, number_roots, open_source
from dicomprep.text import byte_size, count, printable
from dicomprep.urls import is_pacs

T = TypeVar("T", bound=Task)
FIRST_COMMIT = 1.0
COMMIT_EVERY = 10.0  # seconds; the gap doubles from one to the other
_MANY = 256  # new files, from which the pool warms up while the listing goes on


class Run:
    """Lists the sources, has the workers read what is new, enters the results, and commits them now and then."""

    def __init__(self, writer: CacheWriter, job: Job, pool: Pool, progress: Progress, report: Report) -> None:
        self._writer = writer
        self._job = job
        self._pool = pool
        self._progress = progress
        self._report = report
        self._table = FileTable(writer, job)
        elsewhere = self._unpack_on_a_worker if job.adopt else None
        self._bundles = WholeBundles(self._table)
        self._unpacker = Unpacker(job.limits, self._is_wanted, elsewhere, self._bundles.begin)
        self._notes = SurveyNotes(writer.folder)
        self._faster_decodes: Counter[str | None] = Counter()
        self._planes = 0  # that the workers have made
        self._is_whole = True  # no file is half entered, and no commit half made
        self._is_finished = False
        self._has_warned = False
        self._gap = FIRST_COMMIT
        self._commit_at = time.monotonic() + self._gap

    def __call__(self, locations: Sequence[Location]) -> None:
        try:
            self._ingest(locations)
        except BaseException as error:
            if not (isinstance(error, KeyboardInterrupt | DicomprepError) or interrupts.has_come()):
                raise
            if self._is_whole and not self._is_finished:
                with self._in_one_piece():
                    self._bundles.enter_ready(is_last=True)
                    self._writer.commit()
            self._notes.save()
            raise

    @contextmanager
    def _in_one_piece(self) -> Iterator[None]:
        """A step that an interrupt waits for. If it fails all the same, nothing more may be committed."""
        with interrupts.held():
            self._is_whole = False
            yield
            self._is_whole = True

    def _ingest(self, locations: Sequence[Location]) -> None:
        table = self._table
        roots = self._writer.manifest.sources
        roots[:] = map(self._job.access.admit, roots)
        numbers = moves.number_sources(list(number_roots(locations)), roots, table, self._job)
        self._read(self._list(locations, numbers))
        if moved := self._follow_unlisted(locations, numbers):
            self._read(moved)

        untagged = self._convert_again(table.unlisted_without_tags()) if self._job.tags else set()
        forgotten = table.vanished_failures({numbers[root] for root, path in locations if not path})
        forgotten |= self._convert_again(table.orphans())
        self._report.unmatched = unmatched_values(self._writer, table, self._job, self._pool)
        with self._in_one_piece():
            conflicts = self._writer.finish(forgotten | table.forgotten | table.of_erased_patients())
            self._is_finished = True
        self._notes.discard()
        table.fill_in(self._report, forgotten)
        self._report.flags["uid-conflict"] = conflicts
        self._report.flags = +self._report.flags
        self._advise(untagged)

    def _read(self, pending: deque[SourceFile]) -> None:
        self._progress.start("Reading", sum(file.weight for file in pending))
        with closing(self._unpacker.rounds(pending.popleft() for _ in range(len(pending)))) as rounds:
            self._convert(map(self._table.task, self._bundles.files_among(files)) for files in rounds)

    def _list(self, locations: Sequence[Location], numbers: dict[str, int]) -> deque[SourceFile]:
        """The files that need reading."""
        if any(map(is_pacs, numbers)):
            self._pool.warm_up()
        listed = list_files(locations, self._job.access, numbers)
        known = moves.under_known_keys(listed, self._writer.manifest.sources, self._table, self._job)
        wanted = map(self._weighed, filter(self._is_wanted, known))
        pending = deque(islice(wanted, _MANY))
        if len(pending) == _MANY:
            self._pool.warm_up()
        pending.extend(wanted)
        images = sum(file.skip is None and not file.is_bundle and file.key not in self._table for file in pending)
        self._expect(images * plane_bytes(self._job.recipe))
        return pending

    def _is_wanted(self, file: SourceFile) -> bool:
        is_wanted = self._table.admit(file)
        if is_wanted and not self._progress.total:
            self._progress.advance(0)
        return is_wanted

    def _weighed(self, file: SourceFile) -> SourceFile:
        """The file, which counts for nothing in the progress if it is a bundle that the cache has."""
        return file._replace(packed_size=0) if file.is_bundle and self._table.members_of(file) else file

    def _follow_unlisted(self, locations: Sequence[Location], numbers: dict[str, int]) -> deque[SourceFile]:
        """Ask about the cached bundles that the listing lacked, though the filters wouldn't have left them out.

        Enters those that were deleted. Returns those that have changed, as by a move to a patient whom no filter names.
        """
        changed: deque[SourceFile] = deque()
        for root, number in numbers.items():
            source = open_source(root, number, self._job.access)
            starts = {path for of, path in locations if of == root} if source.tells_deletions else set()
            if not starts or not (unlisted := self._table.unlisted_bundles(number, starts)):
                continue
            from dicomprep.cache.selecting import may_pass  # which loads pyarrow.compute, and would delay the start

            is_wanted = may_pass(self._writer.index().take(list(unlisted.values())), self._job.access.conditions)
            for path, bundle in source.look_up(list(compress(unlisted, is_wanted))).items():
                if bundle is None:
                    with self._in_one_piece():
                        self._table.enter_deletions((number, path))
                elif self._table.has_changed(bundle) and self._table.admit(bundle):
                    changed.append(bundle)
        return changed

    def _map(self, tasks: Iterable[T]) -> Iterator[tuple[T, Result]]:
        return self._pool.map(self._job, tasks, self._idle)

    def _unpack_on_a_worker(self, archive: SourceFile) -> list[SourceFile]:
        ((_, result),) = self._map([Unpack(archive)])
        if result.skip:
            raise result.skip
        return result.members

    def _convert(self, rounds: Iterable[Iterable[Convert]]) -> None:
        """Carry out some tasks. Each round is finished before the next is asked for."""
        if self._job.recipe.scope == "series":
            rounds = [self._with_stack_ranges(rounds)]
        for tasks in rounds:
            for group in self._pool.groups(self._job, tasks, self._idle):
                self._enter([(task.file, result) for task, result in group])
            with self._in_one_piece():
                self._bundles.enter_ready()  # one may have ended without any file to convert
            self._advance(0, 0)

    def _convert_again(self, keys: set[FileKey]) -> set[FileKey]:
        """Read some files of the cache, whether or not this run has listed them. Returns those that are gone."""
        missing = set(keys)
        if keys:
            self._convert([self._find(missing)])
        return missing

    def _find(self, missing: set[FileKey]) -> Iterator[Convert]:
        """A task for each of some files of the cache that is still there. It is taken out of `missing`."""
        for file in find_files(missing, self._writer.manifest.sources, self._job.access, self._job.limits):
            missing.discard(file.key)
            yield self._table.task(file, again=True)

    def _enter(self, group: list[tuple[SourceFile, Result]]) -> None:
        """Enter what came of some files, and the bundles whose turn has come."""
        results = [result for _, result in group]
        done = [(file, result) for file, result in group if not self._unpacker.sets_aside(file, result.skip)]
        with self._in_one_piece(), self._table.staging.holding(results):
            self._table.enter((file, result) for file, result in done if not file.in_bundle)
            for file, result in done:
                file.release()
                if file.in_bundle:
                    self._bundles.hold(file, result)
            self._bundles.enter_ready()
        weight = sum(file.weight for file, _ in done)
        self._report.bytes_in += weight
        self._planes += sum(len(result.records) for result in results)
        self._faster_decodes.update(result.faster_decode for result in results)
        self._advance(weight, len(done))

    # Under scope="series"

    def _with_stack_ranges(self, rounds: Iterable[Iterable[Convert]]) -> Iterator[Convert]:
        """New slices move their stack's range, so its cached slices are rendered again, and first."""
        self._progress.start("Grouping", self._progress.total)
        surveyed = [one for tasks in rounds for one in self._survey(tasks)]
        of_failed = {task.file.key for task, _ in surveyed if self._bundles.has_failed(task.file)}
        # So a part of a series moves no range.
        self._enter([(task.file, Result()) for task, _ in surveyed if task.file.key in of_failed])
        surveyed = [(task, uid) for task, uid in surveyed if task.file.key not in of_failed]
        lost: list[Record] = []
        if uids := {uid for _, uid in surveyed if uid}:
            cached = self._table.rows_of_series(uids)
            siblings = {(record["source"], record["path"]) for record in cached}
            siblings -= {task.file.key for task, _ in surveyed}
            found = self._survey(self._find(set(siblings)))
            gone = siblings - {task.file.key for task, _ in found}
            lost = [
                record
                for record in cached
                if (record["source"], record["path"]) in gone and record["shard"] != NO_SHARD
            ]
            surveyed = found + surveyed
        self._progress.start("Reading", sum(task.file.weight for task, _ in surveyed))
        return with_ranges(surveyed, lost, self._map, self._job.recipe)

    def _survey(self, tasks: Iterable[Convert]) -> list[Surveyed]:
        """The tasks that need carrying out, in their order, each with its series. The other files are entered."""
        surveyed: dict[FileKey, Surveyed] = {}

        def keep(task: Convert | Survey, uid: str | None) -> None:
            file = task.file.put_aside()
            surveyed[file.key] = Convert(file, task.history._replace(is_current=False)), uid
            self._advance(file.weight)

        def unknown() -> Iterator[Survey]:
            for task in tasks:
                if task.file in self._notes:
                    keep(task, self._notes[task.file])
                else:
                    surveyed[task.file.key] = task, None  # holds its place
                    yield Survey(task.file, task.history)

        for task, result in self._map(unknown()):
            if result.unchanged or (result.skip and not task.file.skip):
                del surveyed[task.file.key]
                self._enter([(task.file, result)])
            elif result.records:
                uid = result.records[0].get("series_uid")
                self._notes.add(task.file, uid)
                keep(task, uid)
            else:
                keep(task, None)
        return list(surveyed.values())

    # Progress and commits

    def _advance(self, weight: int, files: int = 1) -> None:
        self._progress.advance(weight, files)
        self._commit_if_due()

    def _idle(self) -> None:
        parquet.warm_up()  # the first wait is for the workers to start
        import_module("pyarrow.compute")  # which the last commit would otherwise load while they all wait
        self._progress.draw()
        self._commit_if_due()

    def _commit_if_due(self) -> None:
        """Commit soon after the start, and then less often."""
        if time.monotonic() < self._commit_at:
            return
        self._notes.save()
        if self._writer.has_changes:
            with self._in_one_piece():
                self._writer.commit()
            self._gap = min(2 * self._gap, COMMIT_EVERY)
            self._commit_at = time.monotonic() + self._gap
        else:
            self._commit_at = time.monotonic() + FIRST_COMMIT
        if done := self._progress.done:
            self._expect(self._planes * plane_bytes(self._job.recipe) * (self._progress.total - done) // done)

    def _expect(self, size: int) -> None:
        """Warn, once in a run, if `size` more bytes won't fit."""
        self._has_warned = self._has_warned or warn_of_space(self._writer.folder, size)

    def _advise(self, untagged: set[FileKey]) -> None:
        report = self._report
        helped = self._faster_decodes["fast"] + self._faster_decodes["faster"]
        if 4 * helped >= report.files > 0:
            setting = "faster" if self._faster_decodes["faster"] else "fast"
            report.advice.append(
                f"--decode {setting} would speed up {count(helped, 'file')} in JPEG 2000 several "
                "times over, at a small cost in accuracy."
            )
        if outdated := self._table.count_outdated():
            report.advice.append(
                f"An earlier release read {count(outdated, 'file')} of this cache. `dicomprep verify` says which rows "
                "would now come out differently, and this command with --renew reads them again."
            )
        if renamed := len(self._table.renamed):
            report.advice.append(
                f"The Patient ID of {count(renamed, 'file')} has changed. Check the labels and splits that go by it."
            )
        if reused := self._table.reused:
            warnings.warn(
                printable(
                    f"Another patient is now in {count(len(reused), 'file')} of this cache, such as {reused[0]}. "
                    "Their old rows are stale, and the new images have new rows."
                ),
                stacklevel=2,
            )
        if untagged:
            warnings.warn(
                printable(f"The new tags are unknown for {count(len(untagged), 'cached file')} that can't be found, ")
                + printable(f"such as {min(untagged)[1]}. Their rows have nulls, which no filter takes for an answer."),
                stacklevel=2,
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
