"""The commands as one program, with its exit statuses."""

import gc
import io
import sys
import warnings
from typing import Annotated

import typer

from dicomprep import __version__, temporary
from dicomprep.cli import (
    audit,
    copy,
    demo,
    embed,
    erase,
    evaluate,
    export,
    info,
    ingest,
    predict,
    preview,
    readmit,
    recipes,
    reveal,
    verify,
)
from dicomprep.cli.common import OWN_PROCESS, note
from dicomprep.errors import DicomprepError, SettingError

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _module in (
    ingest,
    info,
    preview,
    audit,
    verify,
    export,
    copy,
    reveal,
    erase,
    readmit,
    embed,
    predict,
    evaluate,
    recipes,
    demo,
):
    app.command(_module.__name__.rpartition(".")[2], epilog=f"\b\nExamples:\n{_module.EXAMPLES}")(_module.command)


def _version(asked: bool) -> None:
    if asked:
        print(f"dicomprep {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """From DICOM archives to pretrained image models. Start with: dicomprep demo"""


def run() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    temporary.sweep()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
            app(prog_name="dicomprep", obj=OWN_PROCESS)
    except (DicomprepError, OSError) as error:
        note(f"Error: {error}")
        sys.exit(2 if isinstance(error, SettingError) else 1)
    finally:
        gc.freeze()  # or Python spends a fifth of a second collecting what the exit frees anyway
