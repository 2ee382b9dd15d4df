from typing import Annotated

from typer import Option, confirm

from dicomprep.cli import common
from dicomprep.errors import SettingError

EXAMPLES = """\
  dicomprep erase cache --patient MRN123
  dicomprep erase cache --where "StudyDate<2015-01-01" --yes
  dicomprep erase cache --rows bad.txt --dry-run"""


def command(
    cache: common.CachePath,
    patients: common.Patients = None,
    where: common.Where = None,
    rows: common.Rows = None,
    key: common.Key = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Don't ask.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    as_json: common.Json = False,
) -> None:
    """Remove patients or rows for good. It shows what would go, and asks."""
    from dicomprep.cache.conditions import parse_conditions
    from dicomprep.cache.selecting import passing
    from dicomprep.cache.snapshot import Snapshot
    from dicomprep.labels.row_lists import read_rows
    from dicomprep.privacy.erase import erase, plain_folder

    if bool(patients) == bool(where or rows):
        raise SettingError("Name patients with --patient, or else choose rows with --where and --rows.")
    chosen = None
    if not patients:
        snapshot = Snapshot(plain_folder(cache))
        chosen = snapshot.described_rows if rows is None else read_rows(rows, snapshot)
        chosen = chosen[passing(snapshot, parse_conditions(where or ()), chosen)]
    if not yes and not dry_run:
        for line in str(erase(cache, patients, chosen, key=key, dry_run=True)).splitlines():
            common.note(line)
        confirm("This can't be undone. Erase?", abort=True, err=True)
    common.show(erase(cache, patients, chosen, key=key, dry_run=dry_run), as_json)
