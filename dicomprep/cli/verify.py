from typing import Annotated

from typer import Exit, Option

from dicomprep.cli import common

EXAMPLES = """\
  dicomprep verify cache
  dicomprep verify cache --repair"""


def command(
    cache: common.CachePath,
    repair: Annotated[bool, Option("--repair", help="Rebuild the damaged rows from their sources.")] = False,
    where: common.WhereTests = None,
    rows: common.RowList = None,
    limit: common.Limit = None,
    storage: common.Storage = None,
    as_json: common.Json = False,
) -> None:
    """Check a cache against its checksums, and name the damaged rows."""
    from dicomprep.cache.packed.pack import is_packed
    from dicomprep.cache.reader import CacheTables
    from dicomprep.pipeline.verify import verify

    chosen = None
    if where or rows:
        chosen = common.chosen_rows(CacheTables(cache, storage_options=common.pairs(storage)), where, rows)
    verdict = verify(
        cache, repair=repair, rows=chosen, limits=common.limits(limit), storage_options=common.pairs(storage)
    )
    common.show(verdict, as_json)
    if not verdict.ok:
        if not repair and not is_packed(cache):
            common.note("Run this again with --repair to rebuild damaged shards from their sources.")
        raise Exit(1)
