"""An annotation file of any format: what it says of whose it is, and what it draws. No reader sees the cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dicomprep.arrays import Floats
from dicomprep.labels.masks.store import Piece
from dicomprep.readers.dicom.header import Header
from dicomprep.space.raster import Mask

#: The SOP Instance UID of an image, and one of its frames, from 0; or None for all of them.
Reference = tuple[str, int | None]


class Grid(NamedTuple):
    affine: Floats  #: from the indices (x, y, z) of voxel centres to the patient
    shape: tuple[int, ...]  #: (D, H, W)


@dataclass(frozen=True)
class Claims:
    """What a file says of whose it is, apart from its path."""

    drawn_on: frozenset[Reference] = frozenset()  #: the images that its drawings refer to
    listed: frozenset[Reference] = frozenset()  #: those that the file as a whole refers to
    series: frozenset[str] = frozenset()
    frames_of_reference: frozenset[str] = frozenset()
    patient_id: str | None = None
    issuer: str | None = None
    grid: Grid | None = None  #: of a label map
    is_flat: bool = False  #: it has no place in the patient, and lies on single images
    is_dicom: bool = False


class Structure(NamedTuple):
    name: str
    aliases: tuple[str, ...] = ()  #: that `classes=` may also call it by
    number: int = 0  #: tells those of one name apart


class Section(NamedTuple):
    """A drawing on one plane: a closed contour, or a frame of pixels."""

    structure: Structure
    references: frozenset[Reference] = frozenset()
    contour: Floats | None = None  #: (n, 3), in the patient
    pixels: Piece | None = None
    shape: tuple[int, ...] = ()  #: of the frame
    affine: Floats | None = None  #: of the frame, whose third axis is its normal; None if it has no place
    spacing: float | None = None  #: from one of the file's planes to the next, if it says
    thickness: float | None = None
    page: int | None = None  #: its number in a picture of several
    frame_of_reference: str | None = None  #: where a file may have several


class Voxels(NamedTuple):
    """A drawing in three dimensions."""

    structure: Structure
    mask: Mask
    affine: Floats
    phase: int | None = None  #: None where the file has one volume


Drawing = Section | Voxels
#: Is told of each structure that a file has, drawn or empty, and says whether it is wanted.
Choose = Callable[[Structure], bool]


class Annotation(ABC):
    """An open file of masks. Its methods raise `PlacementError` for what can't be used."""

    #: Whether its structures are values or colours, of which those that it lacks are empty.
    by_value = False
    #: Whether an image that it lists is annotated even where nothing is drawn on it.
    annotates_listed = False
    pages = 1

    def __init__(self, claims: Claims) -> None:
        self.claims = claims
        self.notes: list[str] = []  #: clauses on what was left out

    def planes(self) -> Floats:
        """A point in each plane that it draws on, with any structure. They show how thick its slices are."""
        return np.empty((0, 3))

    @abstractmethod
    def drawings(self, choose: Choose, phases: int) -> Iterator[Drawing]:
        """What the chosen structures draw. `phases` counts the time points of its images."""


def references(items: list[Header]) -> frozenset[Reference]:
    """The images and frames that the items of a sequence refer to (PS3.3 10.3)."""
    return frozenset(
        (uid, None if frame is None else int(frame) - 1)
        for item in items
        if (uid := item.text("ReferencedSOPInstanceUID"))
        for frame in item.numbers("ReferencedFrameNumber") or [None]
    )


def uids(items: list[Header], keyword: str) -> frozenset[str]:
    return frozenset(filter(None, (item.text(keyword) for item in items)))


def nested(header: Header, *sequences: str) -> list[Header]:
    """The items of a sequence within a sequence, and so on."""
    items = [header]
    for keyword in sequences:
        items = [inner for item in items for inner in item.items(keyword)]
    return items
