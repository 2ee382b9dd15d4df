"""What every reader gives: frames, and their index columns."""

from abc import ABC, abstractmethod
from typing import Any

from dicomprep.pixels.frame import Frame
from dicomprep.recipe import Recipe


class Image(ABC):
    """An open file of `frames` frames, of which none is decoded until it is asked for."""

    frames: int
    #: Whether `decode="fast"` would have cut the work on a frame decoded so far.
    could_be_faster = False

    @abstractmethod
    def frame(self, index: int, recipe: Recipe) -> Frame:
        """Decode one frame."""

    @abstractmethod
    def describe(self, index: int) -> dict[str, Any]:
        """One frame's index columns, with `flags`. They are complete once the frame has been decoded."""

    def tag(self, keyword: str, index: int = 0) -> str | None:
        """One frame's value of a DICOM attribute, as text."""
        return None
