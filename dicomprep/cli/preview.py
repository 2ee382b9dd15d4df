from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dicomprep.cli import common
from dicomprep.errors import SettingError
from dicomprep.text import printable

EXAMPLES = """\
  dicomprep preview cache -o report.html
  dicomprep preview cache -o sheet.png --window lung --masks structures/
  dicomprep preview cache --labels labels.csv --target finding --boxes labels.csv --box-columns x0,y0,x1,y1
  dicomprep preview cache --labels labels.csv --target finding --scores scores.csv
  dicomprep preview archive/ --recipe ct-brain --recipe mine.toml -o compare.png"""


def command(
    sources: Annotated[list[str], Argument(metavar="CACHE|SOURCE...", help="A cache, or what ingest takes.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A .html page or a .png sheet.")] = Path(
        "preview.html"
    ),
    recipe: Annotated[
        list[str] | None, Option(metavar="NAME|FILE", help="For sources: a recipe to try. Repeat it to compare.")
    ] = None,
    count: Annotated[
        int | None,
        Option(metavar="N", help="Images to show.  [default: what fits a page, 48 on a sheet, 6 files]"),
    ] = None,
    where: common.WhereTests = None,
    rows: common.RowList = None,
    window: common.WindowOption = None,
    masks: Annotated[
        Path | None, Option(metavar="PATH", help="Draw masks: a file, a folder, a table of run lengths or saved ones.")
    ] = None,
    mask_format: Annotated[str | None, Option(metavar="NAME", help="Run lengths as siim or kaggle.")] = None,
    boxes: Annotated[Path | None, Option(metavar="FILE", help="Draw boxes: a table or COCO JSON.")] = None,
    box_columns: Annotated[str | None, Option(metavar="LIST", help="The table's four columns of a box.")] = None,
    box_format: Annotated[str | None, Option(metavar="NAME", help="xywh or xyxy, if their names don't tell.")] = None,
    box_label: Annotated[str | None, Option(metavar="COLUMN", help="The column of each box's class.")] = None,
    labels: common.LabelTable = None,
    target: common.TargetColumns = None,
    on: common.On = None,
    key: common.KeyColumn = None,
    scores: common.ScoreTable = None,
    split: common.SplitFile = None,
    encoding: common.Encoding = None,
    formats: common.Formats = None,
    storage: common.Storage = None,
) -> None:
    """See what the model will see: a cache's report, or recipes side by side."""
    from dicomprep.preview.overlay import Joiner
    from dicomprep.preview.write import write_preview

    if (where or rows) and len(sources) > 1:
        raise SettingError("--where and --rows choose among the rows of one cache.")
    shown = common.open_cache(sources[0], where, rows) if where or rows else sources
    joiner = Joiner(sources[0], on, key, encoding)
    found = joiner.labels(labels, target)
    found |= joiner.masks(masks, mask_format)
    found |= joiner.boxes(boxes, box_columns, box_format, box_label)
    options = common.pairs(storage)
    write_preview(
        shown,
        output,
        recipe or (),
        count,
        formats or (),
        options,
        labels=found or None,
        window=window,
        scores=scores,
        split=split,
    )
    print(printable(f"Wrote {output}."))
