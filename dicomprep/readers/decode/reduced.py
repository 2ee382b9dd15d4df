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
from dicomprep.pixels.render import place_frame, render
from dicomprep.pixels.tone import fixed_tone
from dicomprep.readers.decode import codecs
from dicomprep.readers.decode.layout import Decoded, PixelLayout
from dicomprep.readers.decode.streams import Codestream
from dicomprep.recipe import Recipe

_OVERSAMPLING = 1.9  # decoded pixels per plane pixel, below which the codec's own low-pass shows
_LEAST_OVERSAMPLING = 0.7  # that "faster" may try
_TRIAL_DECIBELS = 42.0  # on radiographs and mammograms, a plane is 5 to 10 dB nearer to exact than to its trial
_SMALLEST_SIDE = 400  # below this, anatomy is fine enough to alias in that low-pass
_OVERHANG = 0.25  # how far values may lie outside the window, as a share of its width


def frame(
    stream: Codestream, layout: PixelLayout, recipe: Recipe, repairs: set[str], to_frame: Callable[[Decoded], Frame]
) -> Frame | None:
    """The frame at a lower resolution, or None if it needs its full one."""
    blank = to_frame(Decoded(np.zeros((1, 1), np.uint16), min(layout.bits, 16), layout.signed, layout.photometric))
    if stream.precision > layout.bits:
        return None

    def reduced(levels: int) -> Frame | None:
        if (decoded := decode(stream, levels)) is None:
            return None
        if stream.codec == "jpeg":
            codecs.check_jpeg(stream, repairs)
        small = to_frame(codecs.interpret(decoded[0], stream, layout, repairs))
        return replace(small, reduction=1 << levels, shift=decoded[1], full_shape=stream.shape)

    levels = _halvings(stream, blank, recipe, _OVERSAMPLING)
    if recipe.decode == "fast":
        small = reduced(levels) if levels and _is_straight(blank, recipe) else None
        return small if small and _stays_in_window(small, recipe) else None
    attempts = map(reduced, range(_most_halvings(stream, blank, recipe), 0, -1))
    return next((small for small in attempts if small and _passes_trial(small, recipe)), None)


def would_help(stream: Codestream, full: Frame, recipe: Recipe) -> str | None:
    """The value of `decode` that would have saved much on a frame, if there is one."""
    if stream.codec == "jpeg":
        return None
    if _halvings(stream, full, recipe, _OVERSAMPLING) and _is_straight(full, recipe) and _stays_in_window(full, recipe):
        return "fast"
    return "faster" if _most_halvings(stream, full, recipe) >= 2 else None


def _halvings(stream: Codestream, frame: Frame, recipe: Recipe, oversampling: float) -> int:
    """How often the resolution may be halved. Only the header's part of `frame` is looked at."""
    if stream.samples != 1 or not 8 <= stream.precision <= 16 or frame.signed != stream.signed or frame.colour:
        return 0
    height, width = stream.shape
    geometry = place_frame(frame, (0, 0, width, height), frame.turn, recipe)
    room = min(1 / (max(geometry.scale_x, geometry.scale_y) * oversampling), min(stream.shape) / _SMALLEST_SIDE)
    return min(max(int(room).bit_length() - 1, 0), stream.levels)


def _most_halvings(stream: Codestream, frame: Frame, recipe: Recipe) -> int:
    """Where "faster" begins. Two halvings save nine tenths of the time, so only those are worth a loss of detail."""
    if fixed_tone(frame, recipe) is None:  # a minimum or a percentile needs every pixel
        return 0
    bold = min(_halvings(stream, frame, recipe, _LEAST_OVERSAMPLING), 2)
    return max(_halvings(stream, frame, recipe, _OVERSAMPLING), bold)


def _passes_trial(small: Frame, recipe: Recipe) -> bool:
    """Whether one halving more would change the plane so little that the last one, which changed it less, was safe."""
    stored = small.stored()
    even = np.pad(stored, [(0, side % 2) for side in stored.shape], "edge").astype(np.int32)
    rows = even[::2] + even[1::2]
    words = ((rows[:, ::2] + rows[:, 1::2] + 2) >> 2).astype(stored.dtype)
    fine = recipe.replace(dtype="uint16")
    smaller = replace(small, words=words, reduction=2 * small.reduction)
    difference = render(small, fine).plane.astype(np.float32) - render(smaller, fine).plane
    return bool(np.mean(np.square(difference)) <= 65535**2 / 10 ** (_TRIAL_DECIBELS / 10))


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


def decode(stream: Codestream, levels: int) -> tuple[np.ndarray, float] | None:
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
