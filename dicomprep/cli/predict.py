import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from dicomprep.checks import one_of
from dicomprep.cli import common
from dicomprep.disk import output_path, replacing
from dicomprep.errors import SettingError
from dicomprep.text import commonest
from dicomprep.urls import is_pacs

EXAMPLES = """\
  dicomprep predict model.safetensors new-scans/ -o scores.csv
  dicomprep predict model.safetensors cache --modality CR,DX --pool study --json
  dicomprep predict model.safetensors cache -o scores.csv --report dicomweb+https://pacs.example/dicom-web
  dicomprep predict segmenter.safetensors scans/ -o masks/ --format seg --model networks:unet"""


def command(
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help="A saved dp.Classifier or dp.Segmenter.")],
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="What ingest takes, or one cache.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="PATH", help="A .csv or .json file; for masks, a new folder.")
    ] = None,
    report: Annotated[
        str | None,
        Option(metavar="FOLDER|URL", help="Also write Structured Reports there. A PACS is sent those, or SEGs."),
    ] = None,
    form: Annotated[str | None, Option("--format", metavar="HOW", help="For masks: seg or nifti.")] = None,
    pool: Annotated[str | None, Option(metavar="LEVEL", help="One line for each series, study or patient.")] = None,
    reduce: Annotated[str, Option(metavar="HOW", help="For --pool: mean or max.")] = "mean",
    modality: Annotated[list[str] | None, Option(metavar="LIST", help="Score only these, such as CR,DX.")] = None,
    where: Annotated[list[str] | None, Option(metavar="TEST", help="Score only such as ViewPosition=PA,AP.")] = None,
    rows: common.RowList = None,
    model: common.Model = None,
    formats: common.Formats = None,
    batch_size: Annotated[int | None, Option(metavar="N", min=1, help="32 images, or up to 4 for a segmenter.")] = None,
    device: common.Device = "auto",
    workers: common.Workers = None,
    limit: common.Limit = None,
    storage: common.Storage = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 if any file fails.")] = False,
    as_json: common.Json = False,
) -> None:
    """Score or segment images with a checkpoint, preprocessed just as in training."""
    from dicomprep.cache.writer import safe_output
    from dicomprep.engine.devices import as_device
    from dicomprep.models.checkpoints import is_segmenter
    from dicomprep.models.classifier import Classifier
    from dicomprep.models.predictions import name_model, predict, write_records

    if rows and len(sources) > 1:
        raise SettingError("--rows chooses among the rows of one cache.")
    options: dict[str, Any] = {"formats": formats or (), "workers": workers, "limits": common.limits(limit)}
    options |= {"storage_options": common.pairs(storage), "strict": strict}
    if is_segmenter(checkpoint):
        from dicomprep.export.segmentations import SUFFIXES, write_segmentations
        from dicomprep.models.segmenter import Segmenter

        if pool or not (output or report) or (report and not is_pacs(report)):
            raise SettingError("A segmenter takes -o FOLDER, or --report with the URL of a PACS; and no --pool.")
        form = one_of("--format", form or "seg", SUFFIXES)
        segmenter = Segmenter.load(checkpoint, common.build_user_model(model)).to(as_device(device))
        tests = [*(where or ()), *([f"Modality={','.join(modality)}"] if modality else ())]
        chosen = common.open_cache(sources[0], None, rows).rows if rows else None
        results = segmenter.predict(sources, chosen, batch_size, where=tests, note=common.note, **options)
        folder = output and output_path(output)
        written = write_segmentations(
            results, segmenter.names, folder, form, report, common.note, common.pairs(storage)
        )
        write_records(sys.stdout, written, as_json)
        raise Exit(int(any(record["problem"] for record in written)))
    if form:
        raise SettingError("--format is for a segmenter, and this checkpoint holds a classifier.")
    if output:
        output = safe_output(output, inputs=[checkpoint, *sources])
    images = common.open_cache(sources[0], None, rows) if rows else sources
    classifier = Classifier.load(checkpoint, common.build_user_model(model)).to(as_device(device))
    model_columns = name_model(checkpoint)
    reporter = None
    if report is not None:
        from dicomprep.export.delivery import Delivery
        from dicomprep.export.reports import Reporter, check_level
        from dicomprep.sources.base import Access

        check_level(pool)
        access = Access(common.pairs(storage))
        for source in sources:
            access.admit(source)
        pooling = f"{reduce.lower()} of the {pool.lower().removesuffix('_uid')}" if pool else ""
        reporter = Reporter(classifier, model_columns, pooling, Delivery(report, access), access, common.note)
    records = predict(
        classifier,
        images,
        batch_size or 32,
        common.note,
        pool,
        reduce,
        modality or (),
        where or (),
        reporter,
        **options,
    )
    records = [record | model_columns for record in records]
    if output is None:
        write_records(sys.stdout, records, as_json)
    else:
        with replacing(output) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
            write_records(file, records, as_json or output.suffix.lower() == ".json")
    if reporter:
        delivery = reporter.delivery
        for remark in (*delivery.remarks, f"Reports for {delivery.name}: {commonest(delivery.counts)}."):
            common.note(remark)
        delivery.check()
