import gc
import os
from typing import Annotated

from typer import Argument, Context, Exit, Option

from dicomprep.cli import common
from dicomprep.errors import DicomprepError
from dicomprep.pipeline.imports import quickly

EXAMPLES = """\
  dicomprep ingest archive/ -o cache
  dicomprep ingest ct.zip more/ -o cache --recipe ct-hu --modality CT --no-localizers"""


def _setting(metavar: str, text: str) -> object:
    return Option(metavar=metavar, help=text, show_default=False)


def _spare_the_cpus() -> None:
    """Keep this process from using CPU time that the workers need. pyarrow would spend 0.4 s on importing pandas."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle threads spin
    gc.set_threshold(20_000)  # records hold no cycles, so looking for those is in vain
    with quickly(without=["pandas"]):
        from dicomprep.cache import parquet

        parquet.warm_up()


def command(
    context: Context,
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...", help="Folders, files, archives, globs, URLs or lists of paths.")
    ],
    output: Annotated[str, Option("--output", "-o", metavar="CACHE", help="A new folder, or a cache to add to.")],
    recipe: Annotated[str | None, _setting("NAME|FILE", "A preset or a TOML file. Flags override it.")] = None,
    size: Annotated[str | None, _setting("N|HxW", "The planes' size.  [default: 224]")] = None,
    fit: Annotated[str | None, _setting("HOW", "pad, stretch or crop.  [default: pad]")] = None,
    dtype: Annotated[str | None, _setting("TYPE", "uint8 or uint16.  [default: uint8]")] = None,
    window: Annotated[
        str | None,
        _setting("RULE", "auto, minmax, percentile, full, hu, suv, a name such as lung, or CENTRE,WIDTH."),
    ] = None,
    voi: Annotated[str | None, _setting("WHICH", "Which of a file's windows: window:2, lut:1 or name:TEXT.")] = None,
    percentiles: Annotated[str | None, _setting("LOW,HIGH", "For --window percentile.  [default: 0.5,99.5]")] = None,
    scope: Annotated[str | None, _setting("OF", "frame, or series for one range in each stack.")] = None,
    filter: Annotated[str | None, _setting("NAME", "bilinear or bicubic.  [default: bilinear]")] = None,
    trim: Annotated[bool | None, Option(help="Cut empty background away.", show_default=False)] = None,
    flip: Annotated[str | None, _setting("SIDE", "Mirror so that the anatomy is on the left or right.")] = None,
    orient: Annotated[bool | None, Option(help="Turn frames to their usual display.", show_default=False)] = None,
    spacing: Annotated[float | None, _setting("MM", "One scale for all planes, in millimetres a pixel.")] = None,
    every: Annotated[int | None, _setting("N", "Keep every Nth frame of a file, such as a video.")] = None,
    decode: Annotated[str | None, _setting("HOW", "exact; or for JPEG 2000 and JPEG, fast or faster.")] = None,
    formats: common.Formats = None,
    modality: Annotated[list[str] | None, _setting("LIST", "Keep only these, such as CR,DX.")] = None,
    where: Annotated[list[str] | None, _setting("TEST", "Keep only files such as ViewPosition=PA,AP.")] = None,
    localizers: Annotated[bool, Option(help="Keep scout images.")] = True,
    tag: Annotated[list[str] | None, _setting("KEYWORD", "Add a DICOM attribute to the index.")] = None,
    limit: common.Limit = None,
    workers: common.Workers = None,
    scheduler: Annotated[str | None, _setting("ADDRESS", "Do the work on a Dask cluster.")] = None,
    storage: common.Storage = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Read headers only, and say what would be cached.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the cache that is there.")] = False,
    renew: Annotated[bool, Option("--renew", help="Read again what an earlier release cached.")] = False,
    keep_suspect: Annotated[bool, Option("--keep-suspect", help="Cache files whose pixels may be damaged.")] = False,
    encoding: common.Encoding = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 if any file fails.")] = False,
    as_json: common.Json = False,
) -> None:
    """Cache the images of an archive. Run it again to resume, or to add what is new."""
    if context.obj == common.OWN_PROCESS:
        _spare_the_cpus()
    from dicomprep.pipeline.ingest import check_strict, ingest
    from dicomprep.recipe import as_recipe

    flags = {"size": size, "fit": fit, "dtype": dtype, "window": window, "voi": voi, "percentiles": percentiles}
    given: dict[str, object] = flags | {"scope": scope, "filter": filter, "trim": trim, "flip": flip, "decode": decode}
    given |= {"orient": orient, "spacing": spacing, "every": every}
    try:
        report = ingest(
            sources,
            output,
            as_recipe(recipe, encoding).replace(**{name: value for name, value in given.items() if value is not None}),
            workers=workers,
            formats=formats or (),
            modality=modality or (),
            where=where or (),
            localizers=localizers,
            tags=tag or (),
            limits=common.limits(limit),
            overwrite=overwrite,
            dry_run=dry_run,
            client=scheduler,
            storage_options=common.pairs(storage),
            renew=renew,
            keep_suspect=keep_suspect,
            encoding=encoding,
        )
    except KeyboardInterrupt:
        common.note("Interrupted. The same command goes on from here.")
        raise Exit(130) from None
    common.show(report, as_json)
    if not report.found_images:
        raise DicomprepError("No image was found in the sources" + " that could be read" * bool(report.failed) + ".")
    if strict:
        check_strict(report)
