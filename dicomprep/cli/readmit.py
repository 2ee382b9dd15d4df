from dicomprep.cli import common
from dicomprep.text import printable

EXAMPLES = """\
  dicomprep readmit cache --patient MRN123
  dicomprep readmit cache --rows wrongly-erased.txt"""


def command(cache: common.CachePath, patients: common.Patients = None, rows: common.Rows = None) -> None:
    """Let erased patients or rows in again, with the next ingest."""
    from dicomprep.labels.row_lists import read_rows
    from dicomprep.privacy.erase import readmit

    readmit(cache, patients, read_rows(rows) if rows else None)
    print(printable(f"Readmitted. The next ingest into {cache} adds the files that it finds of them."))
