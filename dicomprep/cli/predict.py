import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from dicomprep.checks import one_of
from dicomprep.cli import common
from dicomprep.disk import output_path, replacing
from dicomprep.errors import SettingError
from dicomprep.text import commonest, printable
from dicomprep.urls import is_pacs

if TYPE_CHECKING:
    from dicomprep.export.reports import Reporter
    from dicomprep.glossary import Record
    from dicomprep.models.left_out import LeftOut
    from dicomprep.models.scorer import Scorer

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
    threshold: Annotated[float | None, Option(metavar="P", help="For masks: mark what is likelier than this.")] = None,
    pool: common.PoolLevel = None,
    reduce: common.Reduce = "mean",
    positive: common.Positive = None,
    tta: common.Tta = None,
    modality: Annotated[list[str] | None, Option(metavar="LIST", help="Score only these, such as CR,DX.")] = None,
    where: Annotated[list[str] | None, Option(metavar="TEST", help="Score only such as ViewPosition=PA,AP.")] = None,
    allow: common.Allow = None,
    rows: common.RowList = None,
    model: common.Model = None,
    formats: common.Formats = None,
    batch_size: common.BatchSize = None,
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
    from dicomprep.export.segmentations import SUFFIXES, write_segmentations
    from dicomprep.models.checkpoints import metadata_of
    from dicomprep.models.classifier import Classifier
    from dicomprep.models.left_out import LeftOut
    from dicomprep.models.predictions import name_model
    from dicomprep.models.segmenter import Segmenter

    if rows and len(sources) > 1:
        raise SettingError("--rows chooses among the rows of one cache.")
    options: dict[str, Any] = {"formats": formats or (), "workers": workers, "limits": common.limits(limit)}
    options |= {"storage_options": common.pairs(storage), "modality": modality or (), "where": where or ()}
    options |= {"allow": allow or (), "batch_size": batch_size}
    options["rows"] = common.open_cache(sources[0], None, rows).rows if rows else None
    left_out = LeftOut()
    if "segmenter" in metadata_of(checkpoint):
        if pool or positive or not (output or report) or (report and not is_pacs(report)):
            raise SettingError("A segmenter takes -o FOLDER, or --report with a PACS; and no --pool or --positive.")
        form = one_of("--format", form or "seg", SUFFIXES)
        segmenter = Segmenter.load(checkpoint, common.build_user_model(model)).to(as_device(device))
        results = segmenter.segmenting(sources, left_out, threshold=threshold, tta=bool(tta), strict=strict, **options)
        folder = output and output_path(output)
        written = write_segmentations(
            results, segmenter.names, folder, form, report, common.note, common.pairs(storage)
        )
        _write(written, None, as_json, left_out)
        raise Exit(int(any(record["problem"] for record in written) or left_out.has_faulty_outputs))
    if form or threshold is not None:
        raise SettingError(
            "--format and --threshold are for a segmenter. A classifier's threshold comes from calibrate."
        )
    output = output and safe_output(output, inputs=[checkpoint, *sources])
    scorer = Classifier.load(checkpoint, common.build_user_model(model)).to(as_device(device)).scorer()
    model_columns = name_model(checkpoint)
    reporter = None
    if report is not None:
        reporter = _reporter(scorer, model_columns, report, sources, storage, pool, reduce, positive, tta)
    rule = scorer.rule(positive)
    with scorer.predicting(sources, left_out, rule, pool=pool, reduce=reduce, tta=tta, **options) as found:
        if strict:
            left_out.check_strict()
        if reporter:
            reporter(found)
        _write([record | model_columns for record in found.records()], output, as_json, left_out)
    if rule.kind == "classes" and not found.calls.any(axis=1).all():
        common.note("A pool of different classes has no prediction. Name the class to look for with --positive.")
    if reporter:
        delivery = reporter.delivery
        for remark in (*delivery.remarks, f"Reports for {delivery.name}: {commonest(delivery.counts)}."):
            common.note(remark)
        delivery.check()
    raise Exit(int(left_out.has_faulty_outputs))


def _reporter(
    scorer: "Scorer",
    model_columns: "Record",
    target: str,
    sources: list[str],
    storage: list[str] | None,
    pool: str | None,
    reduce: str,
    positive: str | None,
    tta: bool | None,
) -> "Reporter":
    from dicomprep.cache.levels import parse_level
    from dicomprep.export.delivery import Delivery
    from dicomprep.export.reports import Reporter, check_level
    from dicomprep.sources.base import Access

    check_level(pool, scorer.sample)
    access = Access(common.pairs(storage))
    for source in sources:
        access.admit(source)
    pooling = f"{reduce.lower()} of the {parse_level(pool)}" if pool else ""
    variations = ["averaged over flips"] if len(scorer.flips(tta)) > 1 else []
    variations += [f"looking for {printable(positive)}"] if positive else []
    rule = scorer.rule(positive)
    return Reporter(rule, model_columns, pooling, variations, Delivery(target, access), access, common.note)


def _write(records: list["Record"], output: Path | None, as_json: bool, left_out: "LeftOut") -> None:
    """Write the table, and say what it lacks."""
    from dicomprep.models.predictions import write_records

    left_out.tell(common.note)
    if output is None:
        write_records(sys.stdout, records, as_json)
        return
    with replacing(output) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        write_records(file, records, as_json or output.suffix.lower() == ".json")
