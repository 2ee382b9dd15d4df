"""What a worker does with one item. `preprocess` takes the same steps in the caller's process."""

from collections.abc import Callable, Iterator
from types import TracebackType

import numpy as np

from dicomprep.errors import Skip
from dicomprep.pipeline.workers.jobs import Job, Outcome
from dicomprep.pipeline.workers.records import add_measures, identity, with_steps
from dicomprep.pixels import ranges
from dicomprep.pixels.frame import Frame
from dicomprep.pixels.render import Contents, goes_by_content, prepare, survey_frames
from dicomprep.readers.blame import blaming_the_file
from dicomprep.readers.blob import Blob
from dicomprep.readers.image import SUSPECT, Image
from dicomprep.readers.open import open_image
from dicomprep.readers.sniff import FORMATS
from dicomprep.sources.archives import Unpacker
from dicomprep.sources.items import Item
from dicomprep.sources.opener import Opener

#: Copies a plane, and gives its slot.
Store = Callable[[np.ndarray], int]

_FEWEST_BINS = 64  # in a frame's histogram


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


class Tasks:
    """The steps that read an item. `alarm` is told how many seconds a step may take, and 0 when it is over."""

    def __init__(self, job: Job, alarm: Callable[[int], object] = lambda seconds: None) -> None:
        self.job = job
        self.opener = Opener(job.access, job.staging if job.staging.name else None)
        self.reading = _Guarded(alarm, job.limits.seconds)

    def blob(self, item: Item) -> Blob:
        """The item's bytes, to be used in a `with` block."""
        with self.reading:
            return self.opener.blob(item, self.job.mapped)

    def image(self, item: Item, blob: Blob, outcome: Outcome | None = None) -> Image | None:
        """The item as an image. With `outcome`, note its digest, and give None if that is the known one."""
        if outcome is not None and (known := item.known_digest):
            with blaming_the_file():
                outcome.digest = blob.digest(known.pixels)
            outcome.unchanged = outcome.digest.value == known.value
            if outcome.unchanged:
                return None
        with self.reading:
            image = open_image(blob, self.job.limits, FORMATS if item.cached else self.job.selection.formats)
            if not item.cached:
                self.job.selection.check(image)
        if outcome is not None:  # before the pixels, so that a file which changes meanwhile is read again
            with blaming_the_file():
                outcome.digest = blob.digest(image.words_at if image.tag("SOPInstanceUID") else None)
        return image

    def frames(self, image: Image) -> Iterator[Frame]:
        for index in range(image.frames):
            with self.reading:
                frame = image.frame(index, self.job.recipe)
            self._check_sound(image)
            yield frame

    def _check_sound(self, image: Image) -> None:
        doubts = [repair for repair in image.repairs if repair.startswith(SUSPECT)]
        if doubts and not self.job.keep_suspect:
            raise Skip("damaged", f"{doubts[0]}; copy the file again, or ingest it with --keep-suspect")

    def contents(self, item: Item, image: Image) -> Contents | None:
        """What the frames of a file are trimmed and flipped by. They are decoded once more for it, one at a time."""
        if image.frames == 1 or not goes_by_content(self.job.recipe):
            return None
        ranges = item.ranges or {}
        frames = ((frame, ranges.get(index)) for index, frame in enumerate(self.frames(image)))
        with blaming_the_file():
            return survey_frames(frames, self.job.recipe)

    def planes(self, item: Item) -> list[np.ndarray]:
        """The planes alone."""
        planes = []
        with self.blob(item) as blob:
            image = self.image(item, blob)
            assert image is not None
            contents = self.contents(item, image)
            with blaming_the_file():
                for index in range(image.frames):
                    frame = image.frame(index, self.job.recipe)
                    words, steps = prepare(frame, self.job.recipe, (item.ranges or {}).get(index), contents)
                    planes.append(steps.apply(words)[0])
        self._check_sound(image)
        return planes

    def survey(self, item: Item) -> Outcome:
        """The header alone: one record, with the number of `frames`."""
        outcome = Outcome()
        with self.blob(item) as blob:
            if image := self.image(item, blob, outcome if item.known_digest is not None else None):
                with self.reading:
                    outcome.records.append(image.describe(0) | {"frames": image.frames})
        return outcome

    def measure(self, item: Item) -> Outcome:
        """A record for each frame, with its `histogram`, and a `checksum` of its pixels."""
        outcome = Outcome()
        with self.blob(item) as blob:
            image = self.image(item, blob)
            assert image is not None
            bins = max(item.bins // image.frames, _FEWEST_BINS)
            for index, frame in enumerate(self.frames(image)):
                with blaming_the_file():
                    record = image.describe(index) | {"histogram": None, "checksum": frame.fingerprint()}
                    if not frame.colour:
                        focus = None if item.focus is None else item.focus.get(index, [])
                        record["histogram"] = ranges.measure(frame, self.job.recipe).merged(bins, focus)
                    outcome.records.append(record)
        return outcome

    def unpack(self, item: Item) -> Outcome:
        """The `members` of an archive, as files in the staging folder."""
        outcome = Outcome()
        for member in Unpacker(self.job.limits, self.job.access, self.job.staging).expand(item, suspect=True):
            if member.data is not None:
                member.spool(self.job.staging, member.data)
            outcome.members.append(member)
        return outcome

    def convert(self, item: Item, store: Store) -> Outcome:
        """A record for each frame, whose plane `store` takes and gives a slot."""
        outcome = Outcome()
        recipe = self.job.recipe
        fingerprints = []
        with self.blob(item) as blob:
            if (image := self.image(item, blob, outcome)) is None:
                return outcome
            contents = self.contents(item, image)
            for index, frame in enumerate(self.frames(image)):
                with blaming_the_file():
                    words, steps = prepare(frame, recipe, (item.ranges or {}).get(index), contents)
                    plane, picture = steps.apply(words)
                    tags = {keyword: image.tag(keyword, index) for keyword in self.job.tags}
                    oddly_turned = not recipe.orient and any(image.display_turn(index))
                    record = with_steps(image.describe(index) | tags, steps, oddly_turned)
                    add_measures(record, plane, picture)
                record["frame"] = index
                record["slot"] = store(plane)
                outcome.records.append(record)
                fingerprints.append(frame.fingerprint(outcome.digest.of_pixels))
        outcome.faster_decode = image.faster_decode
        has_uid = outcome.records[0].get("sop_uid")
        outcome.identity = identity(outcome.records, fingerprints) if has_uid else outcome.digest.value
        return outcome
