"""A decoded frame, with all that its file says about showing it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from dicomprep.pixels.curves import Lut, Rescale, Voi
from dicomprep.space.geometry import Turn


class Preset(NamedTuple):
    """A window or VOI LUT that a file comes with."""

    kind: str  # "lut" or "window"
    name: str
    curve: Voi


@dataclass
class Frame:
    """One 2D image. Bits of `words` above `bits` may hold anything; `stored()` clears them."""

    words: np.ndarray
    bits: int
    signed: bool = False
    modality: Rescale | Lut = Rescale()
    presets: tuple[Preset, ...] = ()
    invert: bool = False
    padding: tuple[float, float] | None = None
    colour: bool = False  # then `modality` gives luma from 0 to 1, and no window applies
    aspect: float = 1.0  # a pixel's height over its width
    spacing: tuple[float, float] | None = None  # millimetres between rows, and between columns
    turn: Turn = Turn()  # to the usual display, under `orient`
    suv_factor: float | None = None  # from modality values, under window="suv"
    # A frame decoded at lower resolution: source pixel edge x lies at (x + shift) / reduction.
    reduction: int = 1
    shift: float = 0.0
    full_shape: tuple[int, int] | None = None
    #: The render steps of the frames that differ from this one only in their pixels. `dataclasses.replace` drops it.
    shared_steps: dict[Any, Any] | None = field(default=None, init=False, repr=False, compare=False)

    def with_words(self, words: np.ndarray) -> "Frame":
        """A frame like this one with other pixels. Such frames share their render steps, where those are settled."""
        if self.shared_steps is None:
            self.shared_steps = {}
        frame = object.__new__(Frame)
        frame.__dict__ = self.__dict__ | {"words": words}
        return frame

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of the source, whatever the resolution of `words`."""
        return self.full_shape or self.words.shape

    @property
    def is_narrow(self) -> bool:
        """Whether the words are integers of 8 or 16 bits, which the fused kernel takes."""
        return self.words.dtype.kind in "iu" and self.words.itemsize <= 2

    @property
    def stored_range(self) -> tuple[int, int]:
        """The lowest and highest integer that `bits` can hold."""
        low = -(1 << self.bits - 1) if self.signed else 0
        return low, low + (1 << self.bits) - 1

    def stored(self) -> np.ndarray:
        """The stored values: masked to `bits` and sign-extended (PS3.5 8.1.1)."""
        if self.words.dtype.kind == "f":
            return self.words
        spare = 8 * self.words.itemsize - self.bits
        words = self.words.view(f"{'i' if self.signed else 'u'}{self.words.itemsize}")
        return (words << spare) >> spare if spare else words

    def fingerprint(self, as_in_file: int | None = None) -> int:
        """A hash that is equal for equal pixels, whichever decoder gave them.

        `as_in_file` is the hash of the file's own words. It serves if `words` is still a view of those.
        """
        # Decoders differ in whether they extend the sign into the spare bits.
        words = self.stored() if self.signed and self.bits < 8 * self.words.itemsize else self.words
        if as_in_file is not None and not words.flags.writeable:
            return as_in_file
        return xxhash.xxh3_64_intdigest(np.ascontiguousarray(words).data)
