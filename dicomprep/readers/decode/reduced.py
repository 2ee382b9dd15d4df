"""Decoding a greyscale frame at only the resolution that its plane needs.

That averages before the window instead of after. `decode="fast"` does so only where the tone is close to a straight
line. `decode="faster"` does so with any tone, and on fewer pixels, wherever a trial shows that it does little harm.
"""

import io
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dicomprep.pixels.curves import Ramp, Rescale
from dicomprep.pixels.frame import Frame
from dicomprep.pixels.render import place_frame
from dicomprep.pixels.tone import fixed_tone
from dicomprep.readers.decode import codecs
from dicomprep.readers.decode.streams import Stream
from dicomprep.readers.header.layout import Decoded, Layout
from dicomprep.recipe import Recipe

_OVERSAMPLING = 1.9  # decoded pixels per plane pixel, below which the codec's own low-pass shows
_SMALLEST_SIDE = 400  # below this, anatomy is fine enough to alias in that low-pass
_OVERHANG = 0.25  # how far values may lie outside the window, as a share of its width


def frame(
    stream: Stream, layout: Layout, recipe: Recipe, repairs: set[str], to_frame: Callable[[Decoded], Frame]
) -> Frame | None:
    """The frame at a lower resolution, or None if it needs its full one."""
    blank = to_frame(Decoded(np.zeros((1, 1), np.uint16), min(layout.bits, 16), layout.signed, layout.photometric))
    levels = _halvings(stream, blank, recipe)
    if not levels or stream.precision > layout.bits or (recipe.decode == "fast" and not _is_straight(blank, recipe)):
        return None
    if stream.codec == "jpeg":
        codecs.check_jpeg(stream, repairs)
    if (decoded := decode(stream, levels)) is None:
        return None
    words, shift = decoded
    small = to_frame(codecs.interpret(words, stream, layout, repairs))
    small = replace(small, reduction=1 << levels, shift=shift, full_shape=stream.shape)
    return small if _stays_in_window(small, recipe) else None


def would_help(stream: Stream, full: Frame, recipe: Recipe) -> bool:
    """Whether `decode="fast"` would have saved much on a frame."""
    possible = stream.codec != "jpeg" and _halvings(stream, full, recipe) > 0
    return possible and _is_straight(full, recipe) and _stays_in_window(full, recipe)


def _halvings(stream: Stream, frame: Frame, recipe: Recipe) -> int:
    """How often the resolution may be halved. Only the header's part of `frame` is looked at."""
    if stream.samples != 1 or not 8 <= stream.precision <= 16 or frame.signed != stream.signed or frame.colour:
        return 0
    height, width = stream.shape
    geometry = place_frame(frame, (0, 0, width, height), frame.turn, recipe)
    room = min(1 / (max(geometry.scale_x, geometry.scale_y) * _OVERSAMPLING), min(stream.shape) / _SMALLEST_SIDE)
    return min(max(int(room).bit_length() - 1, 0), stream.levels)


def _is_straight(frame: Frame, recipe: Recipe) -> bool:
    """Whether the header settles a straight tone, and nothing else depends on the pixels."""
    if frame.padding or recipe.trim or recipe.flip != "none" or (choice := fixed_tone(frame, recipe)) is None:
        return False
    return isinstance(choice.tone.modality, Rescale) and isinstance(choice.tone.voi, Ramp)


def _stays_in_window(frame: Frame, recipe: Recipe) -> bool:
    """Whether the window clips so little of a reduced frame that the order of the steps hardly matters."""
    choice = fixed_tone(frame, recipe)
    assert choice and isinstance(choice.tone.voi, Ramp)
    low = choice.tone.voi.low
    high = choice.tone.voi.high
    values = choice.tone.modality(np.array([frame.words.min(), frame.words.max()], np.float64))
    return bool(max(low - values.min(), values.max() - high) <= _OVERHANG * (high - low))


def decode(stream: Stream, levels: int) -> tuple[np.ndarray, float] | None:
    """The samples at 1 / 2**levels of the resolution, and their shift in source pixels; None on failure."""
    from PIL import Jpeg2KImagePlugin, JpegImagePlugin

    factor = 1 << levels
    height, width = (-(-side // factor) for side in stream.shape)
    try:
        if stream.codec == "jpeg":
            picture = JpegImagePlugin.JpegImageFile(io.BytesIO(stream.data))
            picture.draft("L", (stream.shape[1] // factor, stream.shape[0] // factor))
            words = np.asarray(picture)
            return None if words.shape != (height, width) else (words, 0.0)
        image = Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(stream.data))
        # Pillow's own `reduce` rounds the size to nearest where the codec rounds up, and then fails.
        tile = image.tile[0]
        assert isinstance(tile.args, tuple)
        image.tile = [tile._replace(extents=(0, 0, width, height), args=(tile.args[0], levels, *tile.args[2:]))]
        image._size = (width, height)  # noqa: SLF001
        words = np.asarray(image)
    except (OSError, SyntaxError, ValueError):
        return None
    words = words >> 8 * words.itemsize - stream.precision  # Pillow scales values up to fill the word
    if stream.signed:
        words = (words - (1 << stream.precision - 1)).view(f"i{words.itemsize}")
    return words, (factor - 1) / 2  # a wavelet's samples sit on the first pixel of each block, not mid-block
