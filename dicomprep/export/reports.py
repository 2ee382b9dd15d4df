"""A model's scores as DICOM Structured Reports (PS3.16 TID 1500), written by highdicom."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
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
from dicomprep.export.delivery import Delivery, steady_uid
from dicomprep.export.originals import read_headers
from dicomprep.glossary import Record
from dicomprep.models.predictions import Predictions
from dicomprep.quality.decisions import DecisionRule
from dicomprep.sources.base import Access
from dicomprep.text import count, printable

try:
    from highdicom import sr
except ImportError as error:
    raise DicomprepError("Writing a report needs highdicom. Install dicomprep with its seg extra.") from error

_SCHEME = "99DICOMPREP"  # private schemes begin with 99, by PS3.3 8.2
_COLUMNS = ("row", "source", "path", "frame", "patient_id", "study_uid", "series_uid", "sop_uid", "sop_class")
_LONGEST_NAME = 64
_STUDIES_AT_ONCE = 256  # whose headers are held


class _Result(NamedTuple):
    """What was scored together, and what came of it."""

    records: list[Record]  #: of its frames, from the index
    scores: NDArray[np.float32]
    calls: NDArray[np.bool_]


@dataclass
class Reporter:
    """Makes a report for each scored image, series or study, and delivers it.

    Attributes:
        model: The columns `model` and `model_sha256` of the checkpoint.
        pooling: Such as "mean of the series"; or "" where each sample has its own scores.
        variations: What else the scores depend on besides the checkpoint, such as "averaged over flips".
    """

    rule: DecisionRule
    model: Record
    pooling: str
    variations: list[str]
    delivery: Delivery
    access: Access
    note: Callable[[str], None]

    def __call__(self, found: Predictions) -> None:
        cache = found.cache
        index = cache.columns(*_COLUMNS).combine_chunks()
        studies: dict[tuple, dict[object, list[_Result]]] = defaultdict(lambda: defaultdict(list))
        clips = set(index["sop_uid"].filter(integers(index["frame"], missing=0) > 0).to_pylist())
        nameless = 0
        for number, rows in enumerate(found.members):
            records = [
                row_record | {"is_of_clip": row_record["sop_uid"] in clips}
                for row_record in index.take(rows).to_pylist()
            ]
            if not all(record[name] for record in records for name in ("study_uid", "series_uid", "sop_uid")):
                nameless += len(records)
                continue
            first = records[0]
            report = number if found.units else (first["source"], first["path"])  # the frames of a file share one
            studies[first["study_uid"], first["patient_id"]][report].append(
                _Result(records, found.scores[number], found.calls[number])
            )
        if nameless:
            self.note(f"No report can refer to {count(nameless, 'image')} without DICOM UIDs.")
        listed = [list(reports.values()) for reports in studies.values()]
        for start in range(0, len(listed), _STUDIES_AT_ONCE):
            self._deliver(cache, listed[start : start + _STUDIES_AT_ONCE])

    def _deliver(self, cache: Cache, studies: list[list[list[_Result]]]) -> None:
        """Each study's first file gives the patient. The index knows the rest, unless an earlier release made it."""
        firsts = [reports[0][0][0][0] for reports in studies]
        records = [
            record
            for reports in studies
            for groups in reports
            for group_records, *_ in groups
            for record in group_records
        ]
        unknown = [record for record in records if not record["sop_class"]]
        headers = read_headers(cache, [*firsts, *unknown], self.access, "A report")
        for record in unknown:
            record["sop_class"] = headers[record["source"], record["path"]].get("SOPClassUID")
        for first, reports in zip(firsts, studies, strict=True):
            for groups in reports:
                try:
                    with warnings.catch_warnings():
                        warnings.filterwarnings("ignore", ".* intended person name")  # it would print the patient's
                        report = self._report(headers[first["source"], first["path"]], groups)
                except (AttributeError, ValueError, TypeError, KeyError) as error:
                    raise DicomprepError(f"No report can be made for {first['path']!r}: {cause(error)}.") from error
                self.delivery.send(report)

    def _report(self, header: pydicom.Dataset, groups: list[_Result]) -> pydicom.Dataset:
        records = [record for group_records, *_ in groups for record in group_records]
        digest = self.model["model_sha256"]
        frames = sorted((record["sop_uid"], record["frame"]) for record in records)
        # Version 0.2 always predicted the highest score. A report that says otherwise must not pass for one of those.
        calls = [
            one.calls.tolist() for one in groups if self.rule.kind == "classes" and not one.calls[one.scores.argmax()]
        ]
        uid = steady_uid("SR", digest, self.pooling, *self.variations, *frames, *calls)
        device = sr.DeviceObserverIdentifyingAttributes(steady_uid("model", digest), _name(self.model["model"]))
        observer = sr.ObserverContext(sr.CodedConcept("121007", "DCM", "Device"), device)
        content = sr.MeasurementReport(
            sr.ObservationContext(observer_device_context=observer),
            sr.CodedConcept("363679005", "SCT", "Imaging procedure"),
            [self._measurements(steady_uid(uid, number), *group) for number, group in enumerate(groups)],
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
            series_description=_name(f"Unverified scores of {self.model['model']}"),
            software_versions=__version__,
            specific_character_set="ISO_IR 192",
        )
        texts = (
            str(element.value) for element in report.iterall() if element.VR in pydicom.valuerep.CUSTOMIZABLE_CHARSET_VR
        )
        if max("".join(texts)) <= "\xff":
            report.SpecificCharacterSet = "ISO_IR 100"  # which older viewers read too
        return report

    def _measurements(
        self, uid: str, records: list[Record], values: NDArray, calls: NDArray
    ) -> "sr.MeasurementsAndQualitativeEvaluations":
        parameters = [f"pooled as the {self.pooling}"] if self.pooling else []
        parameters += self.variations
        parameters += [printable(f"{name} from a score of {least:.6g}") for name, least in self.rule.thresholds.items()]
        algorithm = sr.AlgorithmIdentification(
            printable(self.model["model"]), self.model["model_sha256"], parameters or None
        )
        unit = sr.CodedConcept("1", "UCUM", "no units")
        names = self.rule.names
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

    def _evaluations(self, calls: NDArray) -> "list[sr.QualitativeEvaluation]":
        """The class that is predicted; or for each finding with a threshold, whether it is present."""
        pairs = zip(self.rule.names, calls.tolist(), strict=True)
        if self.rule.kind == "classes":
            return [
                sr.QualitativeEvaluation(_code("Prediction"), _code(name)) for name, is_called in pairs if is_called
            ]
        return [
            sr.QualitativeEvaluation(_code(name), codes.cid240.Present if is_called else codes.cid240.Absent)
            for name, is_called in pairs
            if name in self.rule.thresholds
        ]


def check_level(pool: str | None, sample: object) -> None:
    """Raise if a result could be of several studies."""
    if isinstance(sample, Groups) and not {"study_uid", "series_uid", "sop_uid", "path"} & set(sample.columns):
        raise SettingError(f"A report lies in one study, and this model scores all images of one {sample.by} together.")
    if pool is not None and parse_level(pool) == "patient":
        raise SettingError("A report lies in one study, so it can't pool a patient's. Use --pool study or series.")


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


def _name(text: str) -> str:
    """A user's text as DICOM's long strings can hold it."""
    return printable(text).replace("\\", "/").encode()[:_LONGEST_NAME].decode(errors="ignore").strip() or "unnamed"


def _code(name: str) -> "sr.CodedConcept":
    return sr.CodedConcept(xxhash.xxh3_64_hexdigest(name.encode()), _SCHEME, _name(name))
