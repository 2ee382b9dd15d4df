import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dicomprep.cli import common
from dicomprep.text import write_csv

EXAMPLES = """\
  dicomprep reveal cache --key secret.key PN4JX7QWZ2K5TBVRD
  dicomprep reveal cache --key secret.key --where Modality=CT > pseudonyms.csv"""


def command(
    cache: Annotated[Path, Argument(metavar="CACHE", help="The cache that has the true IDs.", show_default=False)],
    key: Annotated[Path, Option(metavar="FILE", help="The key of the pseudonymised copy.")],
    pseudonyms: Annotated[list[str] | None, Argument(metavar="[PSEUDONYM]...", help="By default, all.")] = None,
    where: common.Where = None,
    rows: common.Rows = None,
) -> None:
    """Map pseudonyms back to IDs and UIDs, as CSV."""
    from dicomprep.privacy.pseudonyms import reveal

    table = reveal(common.open_cache(cache, where, rows), key, pseudonyms or None)
    records = (record.values() for batch in table.to_batches(4096) for record in batch.to_pylist())
    write_csv(sys.stdout, table.column_names, records)
