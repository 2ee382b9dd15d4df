"""What follows from the header of a plain image, and so holds for the other slices of its series."""

from mmap import mmap
from typing import NamedTuple

from dicomprep.cache.records import Record
from dicomprep.errors import Skip
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.pipeline.workers.records import with_steps
from dicomprep.pixels.frame import Frame
from dicomprep.pixels.render import Steps, is_settled, prepare
from dicomprep.readers.blob import Blob
from dicomprep.readers.dicom import DicomImage
from dicomprep.readers.header.elements import Header
from dicomprep.readers.header.parse import Parsed
from dicomprep.readers.header.scan import scan
from dicomprep.readers.header.walk import UNDEFINED, Head
from dicomprep.readers.slices.own import OwnColumns, are_classic


class Template(NamedTuple):
    """All that follows from a header, but for the slice's own UID, numbers, position and time."""

    frame: Frame  #: its words give only their shape and type
    record: Record  #: the steady columns, and those of `steps`
    own: OwnColumns
    steps: Steps | None  #: None where they depend on the pixels
    oddly_turned: bool


class Lesson(NamedTuple):
    tags: set[int]  #: that were looked at
    template: Template | None  #: of all files that have the same in those


def learn(data: bytes | mmap, job: Job) -> Lesson | None:
    """What a file shows about files like it, or None if it is cut short or too unusual to compare.

    Only wanted files that hold the very words of one frame, and need no repair, have a template.
    """
    if (found := scan(data)) is None:
        return None
    header, pixels = found
    if pixels.length == UNDEFINED:
        return Lesson(set(), None)
    if pixels.offset + pixels.length > len(data):
        return None
    watched, seen = header.watched()
    try:
        template = _template(watched, pixels, data, job)
    except Skip:
        template = None
    return Lesson(seen, None if watched.repairs else template)


def _template(header: Header, pixels: Head, data: bytes | mmap, job: Job) -> Template | None:
    recipe = job.recipe
    blob = Blob.of(data)
    image = DicomImage(blob, job.limits, Parsed(header, header, pixels, blob))
    job.selection.check(image)
    if image.words_at is None or not are_classic(header):
        return None
    frame = image.frame(0, recipe)
    tags = {keyword: image.tag(keyword) for keyword in job.tags}
    record = image.steady_columns(0) | tags | {"frame": 0}
    own = OwnColumns(header, oriented=record["orientation"] is not None)
    oddly_turned = not recipe.orient and any(image.display_turn(0))
    steps = prepare(frame, recipe)[1] if is_settled(frame, recipe) else None
    return Template(frame, with_steps(record, steps, oddly_turned) if steps else record, own, steps, oddly_turned)
