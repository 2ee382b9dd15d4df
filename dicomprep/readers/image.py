"""What every reader gives: frames, and their index columns."""

from abc import ABC, abstractmethod
from collections.abc import Set

from dicomprep.glossary import Record
from dicomprep.pixels.frame import Frame
from dicomprep.recipe import Recipe
from dicomprep.space.geometry import Turn


class SuspectPixels(str):
    """A note among a file's `repairs` that says why its pixels may be wrong."""

    @classmethod
    def because(cls, sign: str) -> "SuspectPixels":
        return cls(f"the pixels may be damaged: {sign}")


class Image(ABC):
    """An open file of `frames` frames, of which none is decoded until it is asked for."""

    #: For a video this is an estimate, until `frame` has decoded the last frame that the recipe keeps.
    frames: int
    #: Notes on the repairs made so far, and on pixels that are suspect.
    repairs: Set[str] = frozenset()
    #: The value of `decode` that would have cut the work on the last frame, if any.
    faster_decode: str | None = None

    @abstractmethod
    def frame(self, index: int, recipe: Recipe) -> Frame:
        """Decode one frame."""

    @abstractmethod
    def describe(self, index: int) -> Record:
        """One frame's index columns, with `flags`. They are complete once the frame has been decoded."""

    def complete(self, records: list[Record]) -> None:  # noqa: B027
        """Add to the records of all frames what only the end of the file has shown."""

    def pixel_span(self) -> slice | None:
        """Where the file holds the words of its only frame just as they are decoded, if that hash can serve twice."""
        return None

    def is_localizer(self) -> bool:
        """Whether it is a scout image."""
        return False

    def display_turn(self, index: int) -> Turn:
        """The turn that shows a frame as images of its plane usually are."""
        return Turn()

    def tag(self, keyword: str, index: int = 0) -> str | None:
        """One frame's value of a DICOM attribute, as text."""
        return None


def note_repairs(record: Record, repairs: Set[str]) -> Record:
    """Add the notes on repairs and on suspect pixels to a frame's index record, with their flags."""
    if repairs:
        if "repaired" not in record["flags"]:
            record["flags"].append("repaired")
        record["repairs"] = "; ".join(sorted(repairs))
    if "suspect" not in record["flags"] and any(isinstance(repair, SuspectPixels) for repair in repairs):
        record["flags"].append("suspect")
    return record
