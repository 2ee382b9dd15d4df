from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dicomprep.cli import common
from dicomprep.text import printable

EXAMPLES = """\
  dicomprep preview cache -o report.html
  dicomprep preview cache -o sheet.png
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
        Option(metavar="N", help="The most images to show.  [default: 400 on a page, 48 on a sheet, 6 files]"),
    ] = None,
    formats: common.Formats = None,
    storage: common.Storage = None,
) -> None:
    """See what the model will see: a cache's report, or recipes side by side."""
    from dicomprep.preview.write import write_preview

    write_preview(sources, output, recipe or (), count, formats or (), common.pairs(storage))
    print(printable(f"Wrote {output}."))
