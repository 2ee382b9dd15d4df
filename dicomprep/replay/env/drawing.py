"""Pictures of a search for a target: one step, or a whole episode."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from dicomprep.cache.reader import Cache
from dicomprep.replay.observer import Observer
from dicomprep.replay.views import View

_SIDE = 512  # the longer one of an episode's plane, in pixels
_THUMBNAIL = 108
_CELL = 128  # a thumbnail with its caption
_FIRST_COLOUR = np.array([60, 130, 255])
_LAST_COLOUR = np.array([255, 255, 0])


class Move(NamedTuple):
    """An action, and the view that it led to."""

    action: str
    view: View
    iou: float


def to_rgb(plane: NDArray[np.unsignedinteger]) -> NDArray[np.uint8]:
    return (plane >> 8 * (plane.itemsize - 1)).astype(np.uint8)[..., None].repeat(3, axis=-1)


def _plane(cache: Cache, row: int) -> NDArray[np.unsignedinteger]:
    """A row's plane, or a black one if it was erased during its episode."""
    return np.zeros(cache.recipe.shape, cache.recipe.dtype) if cache.is_erased(row, lately=True) else cache[row]


def draw_step(cache: Cache, targets: NDArray[np.float64], view: View) -> NDArray[np.uint8]:
    """The plane at its own size, with the targets in green and the view in yellow."""
    picture = Image.fromarray(to_rgb(_plane(cache, view.row)))
    for box, colour in (*((target, "lime") for target in targets), (view.box, "yellow")):
        ImageDraw.Draw(picture).rectangle(np.asarray(box).tolist(), outline=colour)
    return np.array(picture)


def draw_episode(cache: Cache, targets: NDArray[np.float64], steps: Sequence[Move]) -> NDArray[np.uint8]:
    """The plane with the targets and every view's box, and to its right a thumbnail of each view."""
    colours = [tuple(rgb) for rgb in np.linspace(_LAST_COLOUR, _FIRST_COLOUR, len(steps))[::-1].astype(int).tolist()]
    plane = _plane(cache, steps[0].view.row)
    darkest, brightest = int(plane.min()), int(plane.max())

    def shown(view: View, side: int) -> Image.Image:
        """Stretched over the plane's own range, since Hounsfield units fill little of theirs."""
        size = [max(round(length * side / max(plane.shape)), 1) for length in plane.shape]
        pixels = Observer(cache, None, size)(view)[0].cpu().numpy().astype(float)
        grey = ((pixels - darkest) * 255 / max(brightest - darkest, 1)).clip(0, 255)
        return Image.fromarray(to_rgb(grey.astype(np.uint8)))

    overview = shown(View(steps[0].view.row), _SIDE)
    _draw_trail(overview, _SIDE / max(plane.shape), targets, steps, colours)
    lines = _SIDE // _CELL
    columns = math.ceil(len(steps) / lines)
    picture = Image.new("RGB", (overview.width + columns * _CELL, _SIDE))
    picture.paste(overview)
    for number, (step, colour) in enumerate(zip(steps, colours, strict=True)):
        left = overview.width + number % columns * _CELL + (_CELL - _THUMBNAIL) // 2
        top = number // columns * _CELL
        picture.paste(shown(step.view, _THUMBNAIL), (left, top + 16))
        overlap = f", IoU {step.iou:.2f}" if len(targets) else ""
        ImageDraw.Draw(picture).text((left, top + 2), f"{number} {step.action}{overlap}", colour)
    return np.array(picture)


def _draw_trail(
    picture: Image.Image, zoom: float, targets: NDArray[np.float64], steps: Sequence[Move], colours: Sequence[tuple]
) -> None:
    pen = ImageDraw.Draw(picture)
    boxes = np.array([step.view.box for step in steps]) * zoom
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    for number, (box, colour) in enumerate(zip(boxes, colours, strict=True)):
        pen.rectangle(box.tolist(), outline=colour, width=3 if number == len(steps) - 1 else 1)
        pen.line(centres[max(number - 1, 0) : number + 1].ravel().tolist(), colour, 2)
    for target in targets * zoom:
        pen.rectangle(target.tolist(), outline="lime", width=2)
