"""A model's scores as DICOM Structured Reports (PS3.16 TID 1500), written by highdicom."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pydicom
import xxhash
from numpy.typing import NDArray
from pydicom.sr.codedict import codes

from dicomprep import __version__
from dicomprep.batches.groups import Groups
from dicomprep.cache.levels import parse_level
from dicomprep.cache.parquet import integers
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.export.delivery import steady_uid
from dicomprep.export.ledger import BY_IMAGE, BY_SERIES, BY_STUDY, UID_COLUMNS, Ledger, Unit
from dicomprep.export.originals import long_string, read_headers
from dicomprep.glossary import Record
from dicomprep.models.predictions import Predictions
from dicomprep.models.scorer import Scorer
from dicomprep.quality.decisions import DecisionRule
from dicomprep.sources.base import Access
from dicomprep.tables import as_number
from dicomprep.text import count, plain_name, printable

try:
    from highdicom import sr
except ImportError as error:
    raise DicomprepError("Writing a report needs highdicom. Install dicomprep with its seg extra.") from error

_SCHEME = "99DICOMPREP"  # private schemes begin with 99, by PS3.3 8.2
_COLUMNS = ("row", "source", "path", "frame", "patient_id", *UID_COLUMNS, "sop_class", "checksum")
#: Pairs of classes that only say whether there is a finding.
_ANSWERS = (("0", "1"), ("no", "yes"), ("n", "y"), ("false", "true"), ("negative", "positive"), ("absent", "present"))
_UNITS_AT_ONCE = 256  # whose headers are held


class _Result(NamedTuple):
    """What was scored together, and what came of it."""

    number: int  #: among the predictions
    records: list[Record]  #: of its frames, from the index
    scores: NDArray[np.float32]
    calls: NDArray[np.bool_]


#: The results that each report holds: by unit, and then by the report's content, as the ledger knows them.
Reports = dict[Unit, dict[str, list[_Result]]]


@dataclass
class Reporter:
    """Makes a report for each scored image, series or study, and delivers it.

    Attributes:
        model: The columns `model` and `model_sha256` of the checkpoint.
        target: The column of labels that the model's classes are the values of, if that is known.
        pooling: Such as "mean of the series"; or "" where each sample has its own scores.
        variations: What else the scores depend on besides the checkpoint, such as "averaged over flips".
    """

    rule: DecisionRule
    model: Record
    target: str | None
    pooling: str
    variations: list[str]
    ledger: Ledger
    access: Access
    note: Callable[[str], None]

    def plan(self, found: Predictions) -> Reports:
        """The reports that some predictions make. The frames of a file share one."""
        index = found.cache.columns(*_COLUMNS).combine_chunks()
        clips = set(index["sop_uid"].filter(integers(index["frame"], missing=0) > 0).to_pylist())
        grouped: dict[Unit, dict[object, list[_Result]]] = defaultdict(lambda: defaultdict(list))
        nameless = 0
        for number, rows in enumerate(found.members):
            records = [record | {"is_of_clip": record["sop_uid"] in clips} for record in index.take(rows).to_pylist()]
            if not all(record[name] for record in records for name in UID_COLUMNS):
                nameless += len(records)
                continue
            first = records[0]
            report = number if found.units else (first["source"], first["path"])
            result = _Result(number, records, found.scores[number], found.calls[number])
            grouped[self.ledger.unit_of(first)][report].append(result)
        if nameless:
            self.note(f"No report can refer to {count(nameless, 'image')} without DICOM UIDs.")
        reports: Reports = {}
        for unit, of_unit in grouped.items():
            # An image's scores may depend on the others of its stack or its group.
            context = "" if found.units else _content(result for results in of_unit.values() for result in results)
            is_alone = self.ledger.depth == BY_IMAGE
            reports[unit] = {_content(results) + context * (not is_alone): results for results in of_unit.values()}
        return reports

    def already_sent(self, reports: Reports) -> set[int]:
        """The numbers of the predictions whose reports are at the target."""
        return {
            result.number
            for unit, of_unit in reports.items()
            for content, results in of_unit.items()
            if self.ledger.has(unit, content)
            for result in results
        }

    def send(self, cache: Cache, reports: Reports) -> None:
        """Make and deliver the reports that the target lacks. One that fails costs no other."""
        units = list(reports)
        for start in range(0, len(units), _UNITS_AT_ONCE):
            some = {unit: reports[unit] for unit in units[start : start + _UNITS_AT_ONCE]}
            headers = self._headers(cache, some)
            for unit, of_unit in some.items():
                makers = {content: partial(self._make, cache, headers, of_unit[content]) for content in of_unit}
                self.ledger.send(unit, self.ledger.instances(cache, unit), makers)

    def _headers(self, cache: Cache, reports: Reports) -> dict[tuple, pydicom.Dataset]:
        """One header for each study and patient that needs a report, read in one go; or none, if any is gone."""
        missing = (
            results[0].records[0]
            for unit, of_unit in reports.items()
            for content, results in of_unit.items()
            if not self.ledger.has(unit, content)
        )
        records = {_owner(record): record for record in missing}
        with suppress(DicomprepError):
            return dict(
                zip(records, read_headers(cache, records.values(), self.access, "A report").values(), strict=True)
            )
        return {}

    def _make(self, cache: Cache, headers: dict[tuple, pydicom.Dataset], results: list[_Result]) -> pydicom.Dataset:
        """A file of its study gives the patient. The index knows the rest, unless an earlier release made it."""
        first = results[0].records[0]
        if _owner(first) not in headers:
            (headers[_owner(first)],) = read_headers(cache, [first], self.access, "A report").values()
        if unknown := [record for result in results for record in result.records if not record["sop_class"]]:
            own_headers = read_headers(cache, unknown, self.access, "A report")
            for record in unknown:
                record["sop_class"] = own_headers[record["source"], record["path"]].get("SOPClassUID")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* intended person name")  # it would print the patient's
                return self._report(headers[_owner(first)], results)
        except (AttributeError, ValueError, TypeError, KeyError) as error:
            raise DicomprepError(f"No report can be made for {first['path']!r}: {cause(error)}.") from error

    def _report(self, header: pydicom.Dataset, results: list[_Result]) -> pydicom.Dataset:
        records = [record for result in results for record in result.records]
        digest = self.model["model_sha256"]
        uid = steady_uid("SR", digest, self.pooling, *self.variations, _content(results))
        device = sr.DeviceObserverIdentifyingAttributes(steady_uid("model", digest), long_string(self.model["model"]))
        observer = sr.ObserverContext(sr.CodedConcept("121007", "DCM", "Device"), device)
        content = sr.MeasurementReport(
            sr.ObservationContext(observer_device_context=observer),
            sr.CodedConcept("363679005", "SCT", "Imaging procedure"),
            [self._measurements(steady_uid(uid, number), result) for number, result in enumerate(results)],
        )
        report = sr.ComprehensiveSR(
            list({record["sop_uid"]: _evidence(header, record) for record in records}.values()),
            content,
            series_instance_uid=steady_uid(
                "SR series", digest, self.pooling, *self.variations, records[0]["study_uid"]
            ),
            series_number=400,
            sop_instance_uid=uid,
            instance_number=1,
            manufacturer="dicomprep",
            is_complete=True,
            is_verified=False,
            series_description=long_string(f"Unverified scores of {self.model['model']}"),
            software_versions=__version__,
            specific_character_set="ISO_IR 192",
        )
        texts = (
            str(element.value) for element in report.iterall() if element.VR in pydicom.valuerep.CUSTOMIZABLE_CHARSET_VR
        )
        if max("".join(texts)) <= "\xff":
            report.SpecificCharacterSet = "ISO_IR 100"  # which older viewers read too
        return report

    def _measurements(self, uid: str, result: _Result) -> "sr.MeasurementsAndQualitativeEvaluations":
        _, records, values, calls = result
        parameters = [f"pooled as the {self.pooling}"] if self.pooling else []
        parameters += self.variations
        parameters += [
            printable(f"{self._title(name)} from a score of {least:.6g}")
            for name, least in self.rule.thresholds.items()
        ]
        algorithm = sr.AlgorithmIdentification(
            printable(self.model["model"]), self.model["model_sha256"], parameters or None
        )
        unit = sr.CodedConcept("1", "UCUM", "no units")
        names = map(self._title, self.rule.names)
        clips = {record["sop_uid"] for record in records if record["is_of_clip"]}
        frames = defaultdict(list)
        for record in records:
            frames[record["sop_class"], record["sop_uid"]].append(record["frame"] + 1)
        return sr.MeasurementsAndQualitativeEvaluations(
            sr.TrackingIdentifier(uid, "Scores of a model; not a diagnosis"),
            algorithm_id=algorithm,
            measurements=[
                sr.Measurement(_code(name), float(str(value)), unit) for name, value in zip(names, values, strict=True)
            ],
            qualitative_evaluations=self._evaluations(calls) or None,
            source_images=[
                sr.SourceImageForMeasurementGroup(*uids, frame_numbers if uids[1] in clips else None)
                for uids, frame_numbers in frames.items()
            ],
        )

    def _title(self, name: str) -> str:
        """What a class is called in a report. One such as 1 or "yes" says nothing without its column."""
        names = set(map(plain_name, self.rule.names))
        for negative, positive in _ANSWERS if self.target else ():
            if names == {negative, positive}:
                return f"no {self.target}" if plain_name(name) == negative else str(self.target)
        return f"{self.target} {name}" if self.target and as_number(name) is not None else name

    def _evaluations(self, calls: NDArray) -> "list[sr.QualitativeEvaluation]":
        """The class that is predicted; or for each finding with a threshold, whether it is present."""
        pairs = zip(self.rule.names, calls.tolist(), strict=True)
        if self.rule.kind == "classes":
            return [
                sr.QualitativeEvaluation(_code("Prediction"), _code(self._title(name)))
                for name, is_called in pairs
                if is_called
            ]
        return [
            sr.QualitativeEvaluation(_code(name), codes.cid240.Present if is_called else codes.cid240.Absent)
            for name, is_called in pairs
            if name in self.rule.thresholds
        ]


def _owner(record: Record) -> tuple:
    return record["study_uid"], record["patient_id"]


def _content(results: Iterable[_Result]) -> str:
    """What tells a report from others of its unit: whose images it is of, their pixels, and what is predicted.

    Scores don't count, since their last digits vary with the batch.
    """
    facts = sorted(
        ascii([record["patient_id"], record["sop_uid"], record["frame"], record["checksum"], result.calls.tolist()])
        for result in results
        for record in result.records
    )
    return xxhash.xxh3_128_hexdigest("".join(facts).encode())


def depth_of_reports(scorer: Scorer, pool: str | None) -> int:
    """The kind of unit that a classifier's reports depend on. Raises if one could be of several studies."""
    sample = scorer.sample
    columns = {*(sample.columns if isinstance(sample, Groups) else ["series_uid" if sample else "sop_uid"])}
    if isinstance(sample, Groups) and not {*UID_COLUMNS, "path"} & columns:
        raise SettingError(f"A report lies in one study, and this model scores all images of one {sample.by} together.")
    level = pool and parse_level(pool)
    if level == "patient":
        raise SettingError("A report lies in one study, so it can't pool a patient's. Use --pool study or series.")
    if level == "study" or not {"series_uid", "sop_uid", "path"} & columns:
        return BY_STUDY
    return BY_SERIES if level or scorer.needs_whole_stacks or not {"sop_uid", "path"} & columns else BY_IMAGE


def _evidence(header: pydicom.Dataset, record: Record) -> pydicom.Dataset:
    """An image as a report needs it: its own UIDs, with the patient and the study of a file of that study."""
    image = pydicom.Dataset({tag: header[tag] for tag in header.keys()})  # noqa: SIM118
    for keyword, column in (
        ("SOPClassUID", "sop_class"),
        ("SOPInstanceUID", "sop_uid"),
        ("SeriesInstanceUID", "series_uid"),
    ):
        image.add_new(keyword, "UI", record[column])
    return image


def _code(name: str) -> "sr.CodedConcept":
    return sr.CodedConcept(xxhash.xxh3_64_hexdigest(name.encode()), _SCHEME, long_string(name))
