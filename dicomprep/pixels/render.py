"""A frame and a recipe to a plane."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dicomprep.errors import Skip
from dicomprep.pixels import kernels
from dicomprep.pixels.curves import Ramp, Rescale, Tone, is_padding
from dicomprep.pixels.filters import axis_weights
from dicomprep.pixels.frame import Frame
from dicomprep.pixels.tone import ChosenTone, choose_tone, fixed_tone
from dicomprep.recipe import Recipe
from dicomprep.space.geometry import Box, Geometry, Turn, fit_box, scale_box

_SURVEY_SIDE = 512  # trimming and flipping look at a copy of about this size, which also averages noise out
_BACKGROUND = 0.02  # how far above the darkest value a pixel still counts as empty
_SATURATED = 0.98  # the share of black and white pixels from which a plane is flagged


class RenderSteps(NamedTuple):
    """The settled steps and kernel arguments that turn a frame's stored values into a plane."""

    arguments: tuple[np.ndarray, ...]  #: of the kernel, between the words and the picture
    geometry: Geometry
    choice: ChosenTone
    scaled: tuple[int, int]  #: the picture's shape
    shape: tuple[int, int]  #: the plane's
    dtype: str
    turn: Turn | None
    columns: dict[str, object]  #: of the index, which say how the plane was made

    def apply(self, words: np.ndarray, out: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The plane, which is `out` if that is given; and its picture, which is neither turned nor padded."""
        plane = np.empty(self.shape, self.dtype) if out is None else out
        picture = plane if self.turn is None and self.scaled == self.shape else np.empty(self.scaled, self.dtype)
        kernels.tone_and_resize(words, *self.arguments, picture)  # type: ignore[call-arg]
        if picture is not plane:
            plane.fill(0)
            self.geometry.picture_in(plane)[...] = self.turn.apply(picture) if self.turn else picture
        return plane, picture


class Content(NamedTuple):
    """Small pictures of where the anatomy lies, in one frame or in several together."""

    brightness: np.ndarray  #: above the darkest value
    filled: np.ndarray  #: True where it isn't background


#: The content of a file's frames, by their shape and their turn.
ContentCache = dict[tuple[tuple[int, ...], Turn], Content]


class Rendered(NamedTuple):
    plane: np.ndarray
    geometry: Geometry
    choice: ChosenTone


def render(frame: Frame, recipe: Recipe, stack_range: Ramp | None = None) -> Rendered:
    """Tone, crop, resize and round a frame."""
    words, steps = prepare(frame, recipe, stack_range)
    return Rendered(steps.apply(words)[0], steps.geometry, steps.choice)


def prepare(
    frame: Frame, recipe: Recipe, stack_range: Ramp | None = None, contents: ContentCache | None = None
) -> tuple[np.ndarray, RenderSteps]:
    """The frame's words as the kernel takes them, and the steps that make its plane of those.

    `contents` are those of its file. Without them, the frame is trimmed and flipped by itself.
    """
    shared = frame.shared_steps
    if shared and (settled := shared.get(frame.words.shape)) and settled[0] == recipe:
        return kernels.kernel_input(frame)[0], settled[1]
    choice = choose_tone(frame, recipe, stack_range)
    words, coding, curve = source = _kernel_source(frame, choice.tone)
    height, width = frame.shape
    box: Box = (0.0, 0.0, float(width), float(height))
    turn = frame.turn
    if goes_by_content(recipe):
        content = contents[frame.shape, turn] if contents else _survey(frame, source)
        box, turn = _trim_and_flip(frame, content, recipe)
    geometry = place_frame(frame, box, turn, recipe)
    scaled = geometry.scaled
    arguments = coding, curve, *_weights(frame, geometry[:4], scaled, recipe.filter)
    columns = geometry.columns() | choice.columns()
    steps = RenderSteps(
        arguments, geometry, choice, scaled, recipe.shape, recipe.dtype, turn if any(turn) else None, columns
    )
    if shared is not None and frame.is_narrow and _is_settled(frame, recipe):
        shared[frame.words.shape] = recipe, steps
    return words, steps


def _is_settled(frame: Frame, recipe: Recipe) -> bool:
    """Whether the steps of a frame follow from its header alone."""
    return not goes_by_content(recipe) and fixed_tone(frame, recipe) is not None


def goes_by_content(recipe: Recipe) -> bool:
    """Whether a recipe trims or flips, for which it has to look at the pixels."""
    return recipe.trim or recipe.flip != "none"


def survey_frames(frames: Iterable[tuple[Frame, Ramp | None]], recipe: Recipe) -> ContentCache:
    """What the frames of a file show together, so that they are cut and mirrored alike. Each has its stack's range."""
    contents: ContentCache = {}
    for frame, stack_range in frames:
        content = _survey(frame, _kernel_source(frame, choose_tone(frame, recipe, stack_range).tone))
        if earlier := contents.get((frame.shape, frame.turn)):
            content = Content(earlier.brightness + content.brightness, earlier.filled | content.filled)
        contents[frame.shape, frame.turn] = content
    return contents


def place_frame(frame: Frame, box: Box, turn: Turn, recipe: Recipe) -> Geometry:
    """Where a box of the frame goes in its plane."""
    if recipe.spacing is None:
        return fit_box(box, frame.aspect, recipe.shape, recipe.fit, turn)
    if (
        frame.spacing is None
        or not 1e-3 <= min(frame.spacing) / recipe.spacing <= max(frame.spacing) / recipe.spacing <= 1e3
    ):
        raise Skip("missing-tag", "the recipe's spacing needs PixelSpacing (0028,0030), which is missing or absurd")
    return scale_box(box, (frame.spacing[0] / recipe.spacing, frame.spacing[1] / recipe.spacing), recipe.shape, turn)


def statistics(plane: np.ndarray, picture: np.ndarray) -> tuple[float, float, list[str]]:
    """The plane's mean and deviation on the scale 0..1, and the flags that its picture earns."""
    top = (1 << 8 * plane.itemsize) - 1
    total, squares, clipped = kernels.describe(picture, top)
    flags = []
    if squares * picture.size == total * total:
        flags.append("blank")
    elif clipped >= _SATURATED * picture.size:
        flags.append("saturated")
    return total / plane.size / top, math.sqrt(squares * plane.size - total * total) / plane.size / top, flags


def without_padding(frame: Frame, steps: RenderSteps, picture: np.ndarray) -> dict[str, float]:
    """For a frame with pixel padding, the index columns that describe the part of its picture that is free of it."""
    if frame.padding is None:
        return {}
    count, total, squares = kernels.describe_unmarked(
        picture, is_padding(frame.stored(), frame.padding), *steps.arguments[2:]
    )
    if count == picture.size:
        return {}
    scale = max(count, 1) * ((1 << 8 * picture.itemsize) - 1)
    deviation = math.sqrt(squares * count - total * total) / scale
    return {"padding": 1 - count / picture.size, "inner_mean": total / scale, "inner_std": deviation}


def _kernel_source(frame: Frame, tone: Tone) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The kernel's words, coding and curve."""
    if frame.colour and frame.words.dtype == np.float32:  # luma needs only the clip that the kernel gives floats
        return np.ascontiguousarray(frame.words), np.zeros(4, np.int32), np.zeros(3, np.float32)
    if not frame.is_narrow:  # rare, and too wide for a table or for float32: tone it in float64, in strips
        stored = frame.stored()
        toned = np.empty(frame.words.shape, np.float32)
        for y in range(0, len(stored), 64):
            toned[y : y + 64] = tone(stored[y : y + 64])
        return toned, np.zeros(4, np.int32), np.zeros(3, np.float32)
    return (*kernels.kernel_input(frame), _curve(tone, *frame.stored_range))


@lru_cache(maxsize=8)
def _curve(tone: Tone, lowest: int, highest: int) -> np.ndarray:
    """A ramp's three numbers, or else a table with an entry for each stored value."""
    ramp = _ramp(tone, lowest, highest)
    return tone(np.arange(lowest, highest + 1)).astype(np.float32) if ramp is None else ramp


def _ramp(tone: Tone, lowest: int, highest: int) -> np.ndarray | None:
    """Rescale, window and inversion as one multiply and add, where they are one."""
    rescale = tone.modality
    voi = tone.voi
    if not isinstance(rescale, Rescale) or not isinstance(voi, Ramp) or voi.high <= voi.low:
        return None
    gain = rescale.slope / (voi.high - voi.low)
    if not 1e-30 < abs(gain) < 1:  # steeper than one step from black to white needs a table's exactness
        return None
    # Subtracting a whole value inside the window first is exact, and keeps float32 from cancelling.
    pivot = round(min(max(((voi.low + voi.high) / 2 - rescale.intercept) / rescale.slope, lowest), highest))
    offset = (pivot * rescale.slope + rescale.intercept - voi.low) / (voi.high - voi.low)
    if tone.invert:
        gain = -gain
        offset = 1 - offset
    return np.array([pivot - lowest, gain, min(max(offset, -1e30), 1e30)], np.float32)


def _weights(
    frame: Frame, box: Box, shape: tuple[int, int], filter: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The kernel's starts and weights, of the rows and then of the columns, that resize a box to `shape`."""
    x0, y0, x1, y1 = ((edge + frame.shift) / frame.reduction for edge in box)
    rows = axis_weights(frame.words.shape[0], y0, y1, shape[0], filter)
    columns = axis_weights(frame.words.shape[1], x0, x1, shape[1], filter)
    return *rows, *columns


def _survey(frame: Frame, source: tuple[np.ndarray, np.ndarray, np.ndarray]) -> Content:
    height, width = frame.shape
    cell = max(1, max(height, width) // _SURVEY_SIDE)
    small = np.empty((-(-height // cell), -(-width // cell)), np.uint16)
    whole = 0.0, 0.0, float(width), float(height)
    kernels.tone_and_resize(*source, *_weights(frame, whole, small.shape, "bilinear"), small)
    brightness = small.astype(np.float64) - small.min()
    return Content(brightness, brightness > _BACKGROUND * brightness.max())


def _trim_and_flip(frame: Frame, content: Content, recipe: Recipe) -> tuple[Box, Turn]:
    """The box to keep, and the turn, with a mirror where that brings the brighter half to the recipe's side."""
    height, width = frame.shape
    box: Box = (0.0, 0.0, float(width), float(height))
    small, filled = content
    if recipe.trim and filled.any():
        ys = np.flatnonzero(filled.any(axis=1))
        xs = np.flatnonzero(filled.any(axis=0))
        step_y = height / small.shape[0]
        step_x = width / small.shape[1]
        box = (
            float(math.floor(xs[0] * step_x)),
            float(math.floor(ys[0] * step_y)),
            float(min(math.ceil((xs[-1] + 1) * step_x), width)),
            float(min(math.ceil((ys[-1] + 1) * step_y), height)),
        )
        rows = slice(ys[0], ys[-1] + 1)
        small = small[rows] if frame.turn.transposed else small[:, xs[0] : xs[-1] + 1]
    profile = frame.turn.apply(small).sum(axis=0)
    lean = profile @ (np.arange(profile.size) - (profile.size - 1) / 2)
    mirror = {"none": False, "left": lean > 0, "right": lean < 0}[recipe.flip]
    return box, frame.turn.mirrored() if mirror else frame.turn
