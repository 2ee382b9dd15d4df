"""`decode="fast"`: decoding a greyscale frame at only the resolution that its plane needs."""

import io

import numpy as np

from dicomprep.pixels.curves import Ramp, Rescale
from dicomprep.pixels.frame import Frame
from dicomprep.pixels.tone import fixed_tone
from dicomprep.readers.decode.codecs import may_be_cut
from dicomprep.readers.decode.streams import Stream
from dicomprep.recipe import Recipe
from dicomprep.space.geometry import fit_box

_OVERSAMPLING = 1.9  # decoded pixels per plane pixel, below which the codec's own low-pass shows
_SMALLEST_SIDE = 400  # below this, anatomy is fine enough to alias in that low-pass
_OVERHANG = 0.25  # how far values may lie outside the window, as a share of its width


def halvings(stream: Stream, frame: Frame, recipe: Recipe) -> int:
    """How often the resolution may be halved. Only the header's part of `frame` is looked at.

    Averaging before the window instead of after is right only where the tone is close to a straight line,
    so padding, tables and ranges taken from the pixels all need the full frame.
    """
    plain_samples = stream.samples == 1 and 8 <= stream.precision <= 16 and frame.signed == stream.signed
    if not plain_samples or frame.colour or frame.padding or recipe.trim or recipe.flip != "none":
        return 0
    choice = fixed_tone(frame, recipe)
    if not choice or not isinstance(choice.tone.modality, Rescale) or not isinstance(choice.tone.voi, Ramp):
        return 0
    height, width = stream.shape
    geometry = fit_box((0, 0, width, height), frame.aspect, recipe.shape, recipe.fit)
    room = min(1 / (max(geometry.scale_x, geometry.scale_y) * _OVERSAMPLING), min(stream.shape) / _SMALLEST_SIDE)
    return min(max(int(room).bit_length() - 1, 0), stream.levels)


def stays_in_window(frame: Frame, recipe: Recipe) -> bool:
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
            return None if words.shape != (height, width) or may_be_cut(words, stream) else (words, 0.0)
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
