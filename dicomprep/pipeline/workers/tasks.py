"""What a worker does with one item. `preprocess` takes the same steps in the caller's process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType

import numpy as np

from dicomprep.cache.schema import Record
from dicomprep.cache.shards import checksum
from dicomprep.pipeline.workers.jobs import Job, Outcome
from dicomprep.pixels import ranges
from dicomprep.pixels.curves import Ramp
from dicomprep.pixels.frame import Frame
from dicomprep.pixels.render import Rendered, render, statistics
from dicomprep.readers.blame import blaming_the_file
from dicomprep.readers.image import Image
from dicomprep.readers.open import open_image
from dicomprep.readers.sniff import FORMATS
from dicomprep.recipe import CT_WINDOWS
from dicomprep.sources.archives import Unpacker
from dicomprep.sources.items import Item
from dicomprep.sources.opener import Opener

_IDENTIFYING = ("sop_uid", "series_uid", "patient_id", "instance_number", "position", "checksum")
_FEWEST_BINS = 64  # in a frame's histogram


class _Guarded(blaming_the_file):
    """A block in which decoders work on a file's bytes."""

    def __init__(self, guard: Callable[[bool], None]) -> None:
        self._guard = guard

    def __enter__(self) -> None:
        self._guard(True)

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._guard(False)
        super().__exit__(kind, error, trace)


class Tasks:
    """The steps that read an item. `guard` is told when decoding starts (True) and stops (False)."""

    def __init__(self, job: Job, guard: Callable[[bool], None] = lambda on: None) -> None:
        self.job = job
        self.opener = Opener(job.access, job.staging if job.staging.name else None)
        self._reading = _Guarded(guard)

    @contextmanager
    def open(self, item: Item, outcome: Outcome | None = None) -> Iterator[Image | None]:
        """The item as an image. With `outcome`, note its digest, and give None if that is the known one."""
        with ExitStack() as stack:
            with self._reading:
                blob = stack.enter_context(self.opener.blob(item, self.job.mapped))
            if outcome is not None and (known := item.known_digest):
                with blaming_the_file():
                    outcome.digest = blob.digest(known.pixels)
                outcome.unchanged = outcome.digest.value == known.value
                if outcome.unchanged:
                    yield None
                    return
            with self._reading:
                image = open_image(blob, self.job.limits, FORMATS if item.cached else self.job.selection.formats)
                if not item.cached:
                    self.job.selection.check(image)
            if outcome is not None:  # before the pixels, so that a file which changes meanwhile is read again
                with blaming_the_file():
                    outcome.digest = blob.digest(image.words_at if image.tag("SOPInstanceUID") else None)
            yield image

    def frames(self, image: Image) -> Iterator[Frame]:
        for index in range(image.frames):
            with self._reading:
                frame = image.frame(index, self.job.recipe)
            yield frame

    def planes(self, item: Item, image: Image) -> Iterator[tuple[Frame, Rendered]]:
        for index, frame in enumerate(self.frames(image)):
            with blaming_the_file():
                rendered = render(frame, self.job.recipe, (item.ranges or {}).get(index))
            yield frame, rendered

    def survey(self, item: Item) -> Outcome:
        """The header alone: one record, with the number of `frames`."""
        outcome = Outcome()
        with self.open(item, outcome if item.known_digest is not None else None) as image, self._reading:
            if image:
                outcome.records.append(image.describe(0) | {"frames": image.frames})
        return outcome

    def measure(self, item: Item) -> Outcome:
        """A record for each frame, with its `histogram`, and a `checksum` of its pixels."""
        outcome = Outcome()
        with self.open(item) as image:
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

    def convert(self, item: Item, store: Callable[[np.ndarray], int]) -> Outcome:
        """A record for each frame, whose plane `store` takes and gives a slot."""
        outcome = Outcome()
        with self.open(item, outcome) as image:
            if image is None:
                return outcome
            traits = []
            for index, (frame, rendered) in enumerate(self.planes(item, image)):
                with blaming_the_file():
                    tags = {keyword: image.tag(keyword, index) for keyword in self.job.tags}
                    record = _record(image.describe(index) | tags, rendered)
                    if not self.job.recipe.orient and any(image.display_turn(index)):
                        record["flags"].append("odd-orientation")
                record["frame"] = index
                record["slot"] = store(rendered.plane)
                outcome.records.append(record)
                traits.append([frame.fingerprint(outcome.digest.of_pixels), *map(record.get, _IDENTIFYING)])
        outcome.faster_decode = image.faster_decode
        outcome.identity = outcome.digest.value
        if outcome.records[0].get("sop_uid"):
            outcome.identity = checksum(ascii(traits).encode())
        return outcome


def _record(record: Record, rendered: Rendered) -> Record:
    """Add the columns that come from the plane to those from the header."""
    tone, rule, flags = rendered.choice
    record["mean"], record["std"], earned = statistics(rendered)
    record["flags"] += [*flags, *earned]
    if (rule == "hu" or rule in CT_WINDOWS) and record.get("modality") not in ("CT", None):
        record["flags"].append("not-ct")
    if isinstance(tone.voi, Ramp) and rule != "colour":
        record["window_low"] = tone.voi.low
        record["window_high"] = tone.voi.high
    record.update(rendered.geometry.columns(), window_rule=rule, inverted=tone.invert)
    record["checksum"] = checksum(rendered.plane.data)
    return record
