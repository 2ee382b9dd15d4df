"""Which values of a list, as in `--where AccessionNumber=@cohort.txt`, have matched nothing in an ingest."""

from dataclasses import replace

from dicomprep.cache import parquet
from dicomprep.cache.conditions import OF_A_STUDY, PATH, FromList
from dicomprep.cache.parquet import NO_SHARD
from dicomprep.cache.writer import CacheWriter
from dicomprep.pipeline.file_table import FileTable
from dicomprep.pipeline.pool import Pool
from dicomprep.pipeline.selection import FAILS_THE_TEST
from dicomprep.pipeline.tasks import History, Job, Survey
from dicomprep.sources.base import FileKey
from dicomprep.sources.listing import find_files, open_source


def unmatched_values(writer: CacheWriter, table: FileTable, job: Job, pool: Pool) -> dict[str, list[str]]:
    """For each test with a list, the values that have brought no image into the cache; or with `!=`, kept none out.

    The answer is the same in each run, though most files aren't opened again.
    """
    found = {str(test): _unmatched(test, writer, table, job, pool) for test in job.selection.lists}
    return {test: values for test, values in found.items() if values}


def _unmatched(test: FromList, writer: CacheWriter, table: FileTable, job: Job, pool: Pool) -> list[str]:
    from dicomprep.cache.selecting import unmatched_in  # which loads pyarrow.compute, and would delay the start

    keyword = test.keyword
    roots = writer.manifest.sources
    if test.operator == "!=":
        return unmatched_by_files(test, table.filtered_files(FAILS_THE_TEST + keyword), roots, job, pool)
    index = writer.index()
    index = index.filter(parquet.integers(index["shard"]) != NO_SHARD)
    if test.column in index.column_names:
        return unmatched_in(test, index[test.column])
    records = index.select(["source", "path", "study_uid"]).to_pylist()
    alike = {(keyword in OF_A_STUDY and record["study_uid"]) or row: record for row, record in enumerate(records)}
    keys = [(record["source"], record["path"]) for record in alike.values()]
    return unmatched_by_files(test, keys, roots, job, pool, {record["study_uid"] for record in records})


def unmatched_by_files(
    test: FromList, keys: list[FileKey], roots: list[str], job: Job, pool: Pool, studies: set[str] | None = None
) -> list[str]:
    """The values of a list that none of some files has; or on a PACS, none of some studies or of all that it listed."""
    keyword = test.keyword
    if keyword == PATH:
        return test.unmatched(path for _, path in keys)
    # A PACS has told the values of its studies, and a file is read only where its source hasn't.
    told = {
        number: open_source(root, number, job.access).values_of(keyword, studies) for number, root in enumerate(roots)
    }
    untold = [key for key in keys if told[key[0]] is None]
    values = [value for values in told.values() for value in values or ()]
    return test.unmatched([*values, *_read(keyword, untold, roots, job, pool)])


def _read(keyword: str, keys: list[FileKey], roots: list[str], job: Job, pool: Pool) -> set[str | None]:
    """The values that some files have for an attribute."""
    values: set[str | None] = set()
    tasks = (Survey(file, History(has_rows=True)) for file in find_files(keys, roots, job.access, job.limits))
    for task, result in pool.map(replace(job, tags=(keyword,)), tasks):
        task.file.release()
        values.update(record[keyword] for record in result.records)
    return values
