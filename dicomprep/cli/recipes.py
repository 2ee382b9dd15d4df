from typing import Annotated

from typer import Argument

from dicomprep.checks import one_of
from dicomprep.recipe import presets

EXAMPLES = """\
  dicomprep recipes
  dicomprep recipes ct-hu > mine.toml"""


def command(name: Annotated[str | None, Argument(metavar="[NAME]", help="A preset to print as TOML.")] = None) -> None:
    """List the presets, or print one to start from."""
    texts = {preset: path.read_text() for preset, path in presets().items()}
    if name is not None:
        print(texts[one_of("The preset", name, texts)], end="")
        return
    for preset, text in texts.items():
        print(f"{preset:<12} {text.splitlines()[0].removeprefix('# ')}")
