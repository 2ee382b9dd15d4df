from pathlib import Path
from typing import Annotated

from typer import Option

from dicomprep.cli import common
from dicomprep.disk import replacing
from dicomprep.errors import SettingError
from dicomprep.text import printable

EXAMPLES = """\
  dicomprep audit cache -o audit.html
  dicomprep audit cache -o audit.csv --split split.csv
  dicomprep audit cache -o audit.html --labels labels.csv --target finding --scores scores.csv"""


def command(
    cache: common.CachePath,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="A .html page, or a .csv table that --rows takes.")
    ] = None,
    where: common.WhereTests = None,
    rows: common.RowList = None,
    split: common.SplitFile = None,
    labels: common.LabelTable = None,
    target: common.TargetColumns = None,
    on: common.On = None,
    key: common.KeyColumn = None,
    scores: common.ScoreTable = None,
    encoding: common.Encoding = None,
    count: Annotated[
        int | None, Option(metavar="N", min=1, help="Images to show.  [default: what fits a page]")
    ] = None,
    window: common.WindowOption = None,
) -> None:
    """Find copies, and inverted, turned and outlying images. It changes nothing."""
    from dicomprep.cache.writer import safe_output
    from dicomprep.preview.overlay import Joiner, Overlay
    from dicomprep.preview.page import cache_page
    from dicomprep.preview.tiles import Display
    from dicomprep.quality.review import review

    opened = common.open_cache(cache, where, rows)
    if output:
        output = safe_output(output, opened, filter(None, (rows, split, labels, scores)))
        if output.suffix.lower() not in (".html", ".htm", ".csv"):
            raise SettingError(f"The audit {output} must end in .html for a page, or .csv for a table.")
    display = Display(opened.recipe, window)
    joined = Joiner(str(cache), on, key, encoding).labels(labels, target) or None
    found = review(opened, joined, scores, split, progress=True)
    print(found)
    if output is None:
        return
    if output.suffix.lower() == ".csv":
        found.audit.write_csv(output, opened)
    else:
        with replacing(output) as temporary:
            temporary.write_text(cache_page(opened, count, display, Overlay(opened, joined), found), "utf-8")
    print("\n" + printable(f"Wrote {output}."))
