"""How a file becomes planes. Workers do this for an ingest, and `preprocess` in the caller's own process."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from types import TracebackType

import numpy as np

from dicomprep.cache.erasures import Patient, patient_hash
from dicomprep.cache.shards import checksum
from dicomprep.errors import Skip
from dicomprep.glossary import ERASED, FAILURES, OF_FAILED_FILES, OF_FILTERED_FILES, Record
from dicomprep.pipeline.tasks import Convert, History, Job, Measure, Result, Survey, Unpack
from dicomprep.pixels import ranges
from dicomprep.pixels.frame import Frame
from dicomprep.pixels.render import (
    ContentCache,
    RenderSteps,
    goes_by_content,
    prepare,
    statistics,
    survey_frames,
    without_padding,
)
from dicomprep.readers.blame import blaming_the_file, internal_error
from dicomprep.readers.blob import WORTH_MAPPING, Blob
from dicomprep.readers.image import Image, SuspectPixels
from dicomprep.readers.open import columns_in, open_image
from dicomprep.readers.sniff import FORMATS, HEAD
from dicomprep.recipe import CT_WINDOWS
from dicomprep.sources.archives import Unpacker

#: Copies a plane, and returns its slot.
StorePlane = Callable[[np.ndarray], int]
#: The conversion of one file, which pauses after each of its steps.
Conversion = Generator[None, None, Result]
_DICOM_NAME = re.compile(r"(^|/)[^./]+$|\.(dcm|dicom|ima|\d+)$", re.IGNORECASE)  # no suffix, one of these, or a UID
_GROUP_FILES = 32
_GROUP_BYTES = 4 << 20
_FEWEST_BINS = 64  # in a frame's histogram
_IDENTIFYING = ("sop_uid", "series_uid", "patient_id", "instance_number", "position", "checksum")


class Converter:
    """Carries out the tasks of a job.

    Args:
        job: The run's settings.
        alarm: Is told how many seconds a step on a file's bytes may take, and 0 when that step is over.
    """

    def __init__(self, job: Job, alarm: Callable[[int], object] = lambda seconds: None) -> None:
        self.job = job
        self._reading = _Guarded(alarm, job.limits.seconds)

    def convert(self, tasks: Iterable[Convert], store: StorePlane | None = None) -> Iterator[Result]:
        """The result of each task, in order. Without a `store`, results hold the planes and nothing else.

        Pixels push Python's own code out of the CPU's caches, and it then runs at half its speed. So a group of small
        files takes each step together: all are read, then all headers are parsed, and so on.
        """
        for group in _groups(tasks):
            conversions = dict(enumerate(self._convert(task, store) for task in group))
            results: dict[int, Result] = {}
            try:
                while len(results) < len(group):
                    for number, conversion in conversions.items():
                        if number not in results and (result := _advance(conversion)):
                            results[number] = result
            finally:
                for conversion in conversions.values():
                    conversion.close()
            yield from map(results.__getitem__, conversions)

    def _convert(self, task: Convert, store: StorePlane | None) -> Conversion:
        with self._read(task) as blob:
            try:
                return (yield from self._make_planes(task, blob, store))
            except Skip as skip:
                return self._skipped(skip, blob, task)

    def _make_planes(self, task: Convert, blob: Blob, store: StorePlane | None) -> Conversion:
        result = Result()
        if _is_unchanged(blob, task.history):
            return Result(unchanged=True)
        yield
        image = self._open(blob, task)
        span = image.pixel_span() if store else None
        yield
        if store:  # before the pixels, so that a file which changes meanwhile is read again
            with blaming_the_file():
                result.digest = blob.digest(span)
        contents = self._contents(task, blob, image)
        fingerprints = []
        for index in self._frames(image):
            frame = self._decode(task.history, blob, image, index)
            with blaming_the_file():
                words, steps = prepare(frame, self.job.recipe, (task.ranges or {}).get(index), contents)
                plane, picture = steps.apply(words)
            if store is None:
                result.planes.append(plane)
                continue
            mean, std, flags = statistics(plane, picture)
            measures = {"mean": mean, "std": std, "checksum": checksum(plane.data), "slot": store(plane)}
            measures |= without_padding(frame, steps, picture)
            fingerprints.append(frame.fingerprint(result.digest.of_pixels))
            del frame, words, plane, picture  # or a group would hold them all
            if image.frames == 1:
                yield
            result.records.append(self._describe(image, index, steps, measures, flags))
        if store:
            image.complete(result.records)
            result.faster_decode = image.faster_decode
            has_uid = result.records[0].get("sop_uid")
            result.content = _content_hash(result.records, fingerprints) if has_uid else result.digest.value
        return result

    def _read(self, task: Convert | Survey | Measure) -> Blob:
        with self._reading:
            return task.file.blob(self.job.mapped)

    def _open(self, blob: Blob, task: Convert | Survey | Measure) -> Image:
        """The file as an image. Raises `Skip` if it is none, or is not wanted."""
        selection = self.job.selection
        if self.job.erased.tokens and (patient := self._patient(blob)) and self.job.erased.has_patient(patient):
            raise Skip(ERASED, "its patient was erased")
        with self._reading:
            image = open_image(blob, self.job.limits, FORMATS if task.history.has_rows else selection.formats)
            if not task.history.has_rows:
                selection.check(image, task.file.path)
        return image

    def _frames(self, image: Image) -> Iterator[int]:
        """The frames that the recipe keeps. A video corrects its number of frames as it is decoded."""
        index = 0
        while index < image.frames:
            yield index
            index += self.job.recipe.every

    def _columns(self, blob: Blob, *names: str) -> Record:
        with suppress(Skip), self._reading:
            return columns_in(blob, self.job.limits, names)
        return {}

    def _patient(self, blob: Blob) -> Patient | None:
        found = self._columns(blob, "patient_id", "issuer")
        return Patient(found["patient_id"], found["issuer"]) if found.get("patient_id") else None

    def _is_blank(self, blob: Blob) -> bool:
        """Whether a file begins as one does that was cut within its preamble, or never written."""
        with suppress(Skip), self._reading:
            return not any(blob.peek(0, HEAD).rstrip(b"DIC"))
        return False

    def _skipped(self, skip: Skip, blob: Blob, task: Convert | Survey | Measure) -> Result:
        """The result for a file without planes.

        It says whose the file is, so that an erasure can find its record, and a model knows which series is incomplete.
        """
        path = task.file.path
        if skip.reason == "not-dicom" and _DICOM_NAME.search(path) and self._is_blank(blob):
            skip = Skip("damaged", "it has only zeros where its header should be")
        if skip.reason in FAILURES and not task.history.has_rows:
            skip = self.job.selection.of_path(path) or skip
        patient = self._patient(blob)
        about: Record = {"patient": patient and patient_hash(patient.id)}
        if skip.reason in FAILURES:
            about |= self._columns(blob, *OF_FAILED_FILES, "localizer")
        elif skip.reason == "filtered":
            about |= self._columns(blob, *OF_FILTERED_FILES, "frames")
        return Result(skip.with_traceback(None), about=about)

    def _decode(self, history: History, blob: Blob, image: Image, index: int) -> Frame:
        """One frame. Pixels that may be damaged are refused, unless the cache accepted these very bytes before."""
        with self._reading:
            frame = image.frame(index, self.job.recipe)
            suspect_notes = image.repairs and [repair for repair in image.repairs if isinstance(repair, SuspectPixels)]
            if suspect_notes and not self.job.keep_suspect and (self.job.renew or not _has_digest(blob, history)):
                raise Skip("damaged", f"{min(suspect_notes)}; copy the file again, or ingest it with --keep-suspect")
        return frame

    def _contents(self, task: Convert, blob: Blob, image: Image) -> ContentCache | None:
        """What the frames of a file are trimmed and flipped by. They are decoded once more for it, one at a time."""
        if image.frames == 1 or not goes_by_content(self.job.recipe):
            return None
        ranges = task.ranges or {}
        frames = ((self._decode(task.history, blob, image, index), ranges.get(index)) for index in self._frames(image))
        with blaming_the_file():
            return survey_frames(frames, self.job.recipe)

    def _describe(self, image: Image, index: int, steps: RenderSteps, measures: Record, earned: list[str]) -> Record:
        """A plane's index record: what its header says, how it was made, and the measures and flags of its pixels."""
        with blaming_the_file():
            record = image.describe(index)
            for keyword in self.job.tags:
                record[keyword] = image.tag(keyword, index)
            is_oddly_turned = not self.job.recipe.orient and any(image.display_turn(index))
        record |= steps.columns
        record |= measures
        record["frame"] = index
        flags = record["flags"]
        flags += steps.choice.flags
        rule = steps.choice.rule
        if (rule == "hu" or rule in CT_WINDOWS) and record.get("modality") not in ("CT", None):
            flags.append("not-ct")
        if is_oddly_turned:
            flags.append("odd-orientation")
        flags += earned
        return record

    def inspect(self, task: Survey | Measure | Unpack) -> Result:
        """The result of a task that makes no planes."""
        try:
            if isinstance(task, Unpack):
                return self._unpack(task)
            with self._read(task) as blob:
                try:
                    return self._survey(task, blob) if isinstance(task, Survey) else self._measure(task, blob)
                except Skip as skip:
                    return self._skipped(skip, blob, task)
        except Exception as error:
            return _failure(error)

    def _survey(self, task: Survey, blob: Blob) -> Result:
        if _is_unchanged(blob, task.history):
            return Result(unchanged=True)
        image = self._open(blob, task)
        with self._reading:
            tags = {keyword: image.tag(keyword) for keyword in self.job.tags}
            return Result(records=[image.describe(0) | tags | {"frames": len(list(self._frames(image)))}])

    def _measure(self, task: Measure, blob: Blob) -> Result:
        result = Result()
        image = self._open(blob, task)
        bins = max(task.bins // image.frames, _FEWEST_BINS)
        for index in self._frames(image):
            frame = self._decode(task.history, blob, image, index)
            with blaming_the_file():
                record = image.describe(index) | {"frame": index, "histogram": None, "checksum": frame.fingerprint()}
                if not frame.colour:
                    focus = None if task.focus is None else task.focus.get(index, [])
                    record["histogram"] = ranges.measure(frame, self.job.recipe).merged(bins, focus)
            result.records.append(record)
        return result

    def _unpack(self, task: Unpack) -> Result:
        members = Unpacker(self.job.limits).expand(task.file, any_name=True)
        return Result(members=[member.put_aside() for member in members])


class _Guarded(blaming_the_file):
    """A block in which decoders work on a file's bytes, with the alarm set."""

    def __init__(self, alarm: Callable[[int], object], seconds: int) -> None:
        self._alarm = alarm
        self._seconds = seconds

    def __enter__(self) -> None:
        self._alarm(self._seconds)

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._alarm(0)
        if error:
            super().__exit__(kind, error, trace)


def _groups(tasks: Iterable[Convert]) -> Iterator[list[Convert]]:
    """Runs of small files. A large one goes alone, since it may be mapped, and so could change between the steps."""
    group: list[Convert] = []
    held = 0
    for task in tasks:
        size = task.file.carried_bytes or task.file.size
        cost = size if size is not None and size < WORTH_MAPPING else _GROUP_BYTES + 1
        if group and (held + cost > _GROUP_BYTES or len(group) == _GROUP_FILES):
            yield group
            group = []
            held = 0
        group.append(task)
        held += cost
    if group:
        yield group


def _advance(conversion: Conversion) -> Result | None:
    """Take a conversion's next step. Returns its result, if that was its last."""
    try:
        return next(conversion)
    except StopIteration as end:
        return end.value
    except Exception as error:
        return _failure(error)


def _failure(error: Exception) -> Result:
    if isinstance(error, OSError):  # errors in reading are skips by now, so this is the cache's disk
        raise error
    return Result(error.with_traceback(None) if isinstance(error, Skip) else internal_error(error))


def _is_unchanged(blob: Blob, history: History) -> bool:
    return history.is_current and _has_digest(blob, history)


def _has_digest(blob: Blob, history: History) -> bool:
    with blaming_the_file():
        return history.digest is not None and blob.digest(history.digest.pixels).value == history.digest.value


def _content_hash(records: list[Record], fingerprints: list[int]) -> int:
    """A hash that is equal for copies of one DICOM image, from each frame's record and the hash of its pixels."""
    pairs = zip(records, fingerprints, strict=True)
    return checksum(ascii([[fingerprint, *map(record.get, _IDENTIFYING)] for record, fingerprint in pairs]).encode())
