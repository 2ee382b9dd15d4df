"""A file of masks in any format: what it says about its images, and what it draws. No reader sees the cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dicomprep.arrays import Floats
from dicomprep.labels.masks.storage import Piece
from dicomprep.labels.match import PlacementError, Reference, Uids
from dicomprep.space.raster import Mask

if TYPE_CHECKING:
    from dicomprep.readers.dicom.header import Header


class NotItsMask(PlacementError):
    """A file is named after some images, but is no mask of them: it holds no labels, or is of another scan."""


class Truncated(PlacementError):
    """A DICOM file is cut short. What is left of it may still say which images it was meant for."""

    def __init__(self, uids: Uids) -> None:
        super().__init__("the file is truncated")
        self.uids = uids


class Grid(NamedTuple):
    """Where the voxels of a label map lie."""

    affine: Floats  #: from the indices (x, y, z) of voxel centres to the patient
    shape: tuple[int, ...]  #: (D, H, W)


class Structure(NamedTuple):
    """One thing that a file outlines: an ROI, a segment, or a value of a label map."""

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
#: A function that is called for each structure of a file, drawn or empty, and returns whether it is wanted.
Choose = Callable[[Structure], bool]


class MaskFile(ABC):
    """An open file of masks. Its methods raise `PlacementError` for what can't be used."""

    #: What it says about its images, if it is DICOM.
    uids: Uids | None = None
    #: The voxels of a label map.
    grid: Grid | None = None
    #: Whether it has no place in the patient, and so lies on single images.
    is_flat = False
    #: Whether its structures are values or colours, of which those that it lacks are empty.
    by_value = False
    #: Whether an image that it lists is annotated even where nothing is drawn on it.
    annotates_listed = False
    #: The name of the checkpoint that predicted all of it, if dicomprep wrote it for a model.
    model: str | None = None
    #: The algorithms of those structures that it marks as automatic.
    algorithms: frozenset[str] = frozenset()
    pages = 1

    def __init__(self) -> None:
        self.notes: list[str] = []  #: clauses on what was left out

    def planes(self) -> Floats:
        """A point in each plane that the file draws on, with any structure. They show how thick its slices are."""
        return np.empty((0, 3))

    @abstractmethod
    def drawings(self, choose: Choose, phases: int) -> Iterator[Drawing]:
        """What the chosen structures draw. `phases` counts the time points of its images."""


def references(items: list["Header"]) -> frozenset[Reference]:
    """The images and frames that the items of a sequence refer to (PS3.3 10.3)."""
    return frozenset(
        (uid, None if frame is None else int(frame) - 1)
        for item in items
        if (uid := item.text("ReferencedSOPInstanceUID"))
        for frame in item.numbers("ReferencedFrameNumber") or [None]
    )


def texts(items: list["Header"], keyword: str) -> frozenset[str]:
    """The values that the items of a sequence have for one attribute."""
    return frozenset(filter(None, (item.text(keyword) for item in items)))


def nested(header: "Header", *sequences: str) -> list["Header"]:
    """The items of a sequence within a sequence, and so on."""
    items = [header]
    for keyword in sequences:
        items = [inner for item in items for inner in item.items(keyword)]
    return items
