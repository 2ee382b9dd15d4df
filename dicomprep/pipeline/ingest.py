"""`dp.ingest`: from sources to a cache."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dicomprep import interrupts, temporary
from dicomprep.cache.conditions import PATH, Texts, Where
from dicomprep.cache.shards import plane_bytes
from dicomprep.cache.writer import inspect, writing
from dicomprep.checks import whole
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.glossary import FAILURES
from dicomprep.limits import Limits
from dicomprep.pipeline.cluster import DaskPool
from dicomprep.pipeline.pool import LocalPool, Pool
from dicomprep.pipeline.progress import Progress
from dicomprep.pipeline.report import MOST_FAILURES, Failure, Report
from dicomprep.pipeline.run import Run, warn_of_space
from dicomprep.pipeline.selection import FAILS_THE_TEST, Selection, keywords
from dicomprep.pipeline.tasks import Job
from dicomprep.pipeline.unmatched import unmatched_by_files
from dicomprep.recipe import Recipe, as_recipe
from dicomprep.redaction import redact
from dicomprep.sources.base import Access, FileKey, Location
from dicomprep.sources.listing import Sources, list_files, number_roots, resolve
from dicomprep.text import count, printable
from dicomprep.urls import is_url

if TYPE_CHECKING:
    from distributed import Client


@interrupts.remembering()
def ingest(
    sources: Sources,
    cache: PathLike,
    recipe: Recipe | PathLike | None = None,
    *,
    workers: int | None = None,
    formats: Texts = (),
    modality: Texts = (),
    where: Where = (),
    localizers: bool = True,
    tags: Texts = (),
    limits: Limits | None = None,
    strict: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: bool = True,
    client: "Client | str | None" = None,
    storage_options: Mapping[str, object] | None = None,
    renew: bool = False,
    keep_suspect: bool = False,
    encoding: str | None = None,
) -> Report:
    """Cache every image of the sources. Run again, it reads only what is new, changed or failed.

    Args:
        sources: Folders, files, archives, globs, URLs, DICOMDIRs or text files of paths; one or a list.
        cache: A new or empty folder, or a cache of the same recipe.
        recipe: A `Recipe`, a preset's name or a TOML file.
        workers: Processes; by default one for each CPU that this process may use.
        formats: Formats to read besides DICOM, such as "png,nifti", or "all".
        modality: The modalities to keep.
        where: Conditions that must all hold, such as "ViewPosition=PA,AP" or {"PatientSex": "F"}.
            "PatientID=@ids.txt" takes its values from a file, and the report names those that matched nothing.
        localizers: Whether to keep scout images.
        tags: DICOM keywords to add to the index, as text columns.
        limits: Bounds on one file's size and time.
        strict: Raise at the end if any file failed. The others are cached all the same.
        overwrite: Replace the cache that is there.
        dry_run: Read headers only, write nothing, and report what a new cache would hold.
        progress: Show progress on standard error.
        client: A Dask client, or a scheduler's address, to do the work.
        storage_options: Options for fsspec, such as {"anon": True}; or for a PACS, such as {"aet": "RESEARCH"}.
        renew: Read the files again that an earlier release cached. Their rows keep their numbers.
        keep_suspect: Cache the files whose compressed pixels may be damaged, flagged `suspect`. By default they fail.
        encoding: The encoding of a list or a recipe file that is not UTF-8, UTF-16 or Windows-1252.

    Examples:
        >>> report = dp.ingest("archive/", "chests/", "chest-xray", modality="CR,DX")
        >>> report.images, report.skipped["filtered"]
        (16, 12)
    """
    started = time.monotonic()
    folder = cache_folder(cache)
    selection = Selection.parse(formats, modality, where, localizers, encoding)
    job = Job(
        recipe=as_recipe(recipe, encoding),
        limits=limits or Limits(),
        selection=selection,
        access=Access(dict(storage_options or {}), avoid=folder, conditions=selection.queries),
        adopt=client is not None and not dry_run,
        mapped=True,
        renew=renew,
        keep_suspect=keep_suspect,
    )
    tags = keywords(tags)
    workers = None if workers is None else whole("workers", workers)
    locations = resolve(sources, job.access, encoding)
    report = Report(str(cache), dry_run)
    pool = LocalPool(workers) if client is None or dry_run else DaskPool(client)
    with closing(pool), closing(Progress(progress)) as bar, closing(job.access):
        if dry_run:
            inspect(folder, job.recipe, overwrite)
            _forecast(locations, job, pool, bar, report)
            warn_of_space(folder, report.bytes_out)
        else:
            # The pool closes before the writer too, so that no worker writes to a folder that is unlocked.
            with writing(folder, job.recipe, overwrite) as writer, closing(pool):
                writer.add_tags(tags)
                erased = writer.before.tokens(patients_only=True)
                job = replace(job, tags=tuple(writer.manifest.tags), erased=erased).with_scratch(writer.staging)
                Run(writer, job, pool, bar, report)(locations)
    report.seconds = time.monotonic() - started
    if strict:
        check_strict(report)
    return report


def _forecast(locations: Sequence[Location], job: Job, pool: Pool, progress: Progress, report: Report) -> None:
    """Fill in a report from headers alone. Copies and damaged pixels only show in decoding, so these are bounds."""
    with temporary.Folder() as scratch:
        lists = [test for test in job.selection.lists if test.operator != "!="]
        job = replace(job, tags=tuple(test.keyword for test in lists if test.keyword != PATH)).with_scratch(scratch)
        values: dict[str, set[str | None]] = {test.keyword: set() for test in lists}
        filtered: dict[str, list[FileKey]] = defaultdict(list)  # by the reason
        roots = number_roots(locations)
        listed = list_files(locations, job.access, roots)
        files = {f"{file.source.root.rstrip('/')}/{file.path}": file for file in listed}.values()
        progress.start("Scanning", sum(file.weight for file in files))
        for file, result in pool.survey(job, files, progress.draw):
            file.release()
            progress.advance(file.weight)
            report.bytes_in += file.weight
            if skip := result.skip:
                report.skipped[skip.reason] += 1
                filtered[skip.detail].append(file.key)
                if skip.reason in FAILURES and len(report.failures) < MOST_FAILURES:
                    report.failures.append(Failure(file.path, skip.reason, skip.detail.partition("\n")[0]))
            for record in result.records:
                for keyword, seen in values.items():
                    seen.add(file.path if keyword == PATH else record[keyword])
                frames = record["frames"]
                report.files += 1
                report.images += frames
                report.modalities[record.get("modality") or "unknown"] += frames
                report.source_sizes[f"{record['source_height']} x {record['source_width']}"] += frames
                report.flags.update(dict.fromkeys(record["flags"], frames))
        for test in job.selection.lists:
            if test.operator == "!=":
                left = unmatched_by_files(test, filtered[FAILS_THE_TEST + test.keyword], list(roots), job, pool)
            else:
                left = test.unmatched(values[test.keyword])
            report.unmatched |= {str(test): left} if left else {}
    report.rows = report.images
    report.bytes_out = report.images * plane_bytes(job.recipe)


def check_strict(report: Report) -> None:
    """Raise if any file failed."""
    if report.failures:
        first = report.failures[0]
        raise DicomprepError(
            printable(f"{count(report.failed, 'file')} failed, the first {first.path}: {first.detail}.")
        )


def cache_folder(cache: PathLike) -> Path:
    """The absolute path of a cache that is to be written. Raises for a URL."""
    if not str(cache) or is_url(str(cache)):
        raise SettingError(
            f"The cache must be a local or mounted folder, not {redact(str(cache))!r}. "
            "For a bucket, copy it there afterwards."
        )
    return Path(cache).expanduser().absolute()
