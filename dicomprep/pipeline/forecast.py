"""A dry run: what an ingest would find, from headers alone."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dicomprep.cache.shards import plane_bytes
from dicomprep.pipeline.committing import warn_of_space
from dicomprep.pipeline.progress import Progress
from dicomprep.pipeline.report import Report
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.pipeline.workers.pools import Pool
from dicomprep.pipeline.workers.survey import survey_all
from dicomprep.sources.listing import Lister
from dicomprep.sources.picks import Pick


def forecast(picks: Sequence[Pick], folder: Path, job: Job, pool: Pool, progress: Progress, report: Report) -> None:
    """Fill in the report. Copies and damaged pixels only show in decoding, so its counts are upper bounds."""
    lister = Lister(job.access, avoid=folder)
    listed = {item.url or item.path: item for pick in picks for item in lister.list(0, pick)}
    progress.start("Scanning", sum(item.weight for item in listed.values()))
    with tempfile.TemporaryDirectory() as scratch:
        job = replace(job, staging=Path(scratch))
        for item, outcome in survey_all(listed.values(), job, pool, progress.draw):
            item.release()
            progress.advance(item.weight)
            report.bytes_in += item.weight
            if outcome.skip:
                report.note_skip(item.path, outcome.skip.reason, outcome.skip.detail)
            for record in outcome.records:
                report.files += 1
                report.note_images(record, record["frames"])
    report.rows = report.images
    report.bytes_out = report.images * plane_bytes(job.recipe)
    warn_of_space(folder, report.bytes_out)
