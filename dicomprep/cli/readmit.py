from typing import Annotated

from typer import Option

from dicomprep.cli import common
from dicomprep.text import printable

EXAMPLES = """\
  dicomprep readmit cache --patient MRN123
  dicomprep readmit cache --rows wrongly-erased.txt"""


def command(
    cache: common.CachePath,
    patients: common.PatientIds = None,
    rows: common.RowList = None,
    all_rows: Annotated[bool, Option("--all-rows", help="All images that were erased without their patient.")] = False,
) -> None:
    """Let erased patients or rows in again, with the next ingest."""
    from dicomprep.cache.reader import CacheTables
    from dicomprep.privacy.erase import plain_folder, readmit
    from dicomprep.tables import read_rows

    listed = read_rows(rows, CacheTables(plain_folder(cache))) if rows else None
    readmit(cache, patients, "all" if all_rows else listed)
    print(printable(f"Readmitted. The next ingest into {cache} adds the files that it finds of them."))
