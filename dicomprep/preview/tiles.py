"""Planes as pictures for a screen."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from dicomprep.cache.reader import Cache
from dicomprep.errors import SettingError
from dicomprep.pixels import curves
from dicomprep.pixels.units import SCALES, to_units
from dicomprep.recipe import CT_WINDOWS, UNITS, Recipe, parse_window
from dicomprep.text import printable

SIDE = 224
#: The centre and width of the windows on offer for planes of physical units. The first is the default.
WINDOWS = {
    "hu": {"soft-tissue": CT_WINDOWS["soft-tissue"]} | CT_WINDOWS,
    "suv": {f"SUV 0 to {top:g}": (top / 2, top) for top in (10, 2.5, 5, 20, 50)},
}
#: The page holds a plane's integers divided by these: whole Hounsfield units, and SUV in steps of 1/64.
_DIVISORS = {"hu": 8, "suv": 4}
_MARGIN = 10
_LINE = 16

Colour = tuple[int, int, int]
Window = str | tuple[float, float] | None


class Display:
    """How the planes of a recipe are shown: in their own tones, or in a window if they hold physical units."""

    def __init__(self, recipe: Recipe, window: Window = None) -> None:
        self.units = str(recipe.window) if recipe.window in UNITS else None
        #: By name. Pictures are made in the first.
        self.windows = dict(WINDOWS[self.units]) if self.units else {}
        if window is None:
            return
        chosen = parse_window(window, ())
        if self.units is None:
            raise SettingError("A window needs planes of window 'hu' or 'suv'. These have been windowed already.")
        if isinstance(chosen, str) and chosen not in self.windows:
            raise SettingError("Named windows are for CT. For SUV give a centre and a width, such as 5,10.")
        first = {chosen: self.windows[chosen]} if isinstance(chosen, str) else {"chosen": chosen}
        self.windows = first | self.windows

    @property
    def note(self) -> str:
        """A sentence that names the window, or nothing."""
        if not self.units:
            return ""
        name, (centre, width) = next(iter(self.windows.items()))
        if self.units == "suv":
            return f"SUV is shown from {centre - width / 2:g} to {centre + width / 2:g}."
        return f"Hounsfield units are shown in the {name} window (centre {centre:g}, width {width:g})."

    def picture(self, plane: NDArray[np.unsignedinteger], side: int = SIDE) -> Image.Image:
        """Eight bits, no larger than `side`."""
        if self.units:
            function = "LINEAR" if self.units == "hu" else "LINEAR_EXACT"
            unit = curves.window(*next(iter(self.windows.values())), function)(to_units(plane, self.units))
        else:
            unit = plane / np.iinfo(plane.dtype).max
        image = Image.fromarray(np.rint(unit * 255).astype(np.uint8))
        return image.resize(fitted(image.size[::-1], side), Image.Resampling.LANCZOS)


class Tile(NamedTuple):
    picture: Image.Image
    caption: str
    remark: str = ""


def data_url(image: Image.Image) -> str:
    """A picture as JPEG, or one with a palette as PNG."""
    file = io.BytesIO()
    kind = "png" if image.mode == "P" else "jpeg"
    image.save(file, kind, quality=85, subsampling=0)
    return f"data:image/{kind};base64," + base64.b64encode(file.getvalue()).decode()


def fitted(shape: tuple[int, int], side: float) -> tuple[int, int]:
    """The width and height at which a plane is no larger than `side`."""
    zoom = min(1, side / max(shape))
    return max(1, round(shape[1] * zoom)), max(1, round(shape[0] * zoom))


def packed_values(cache: Cache, rows: Sequence[int], size: tuple[int, int]) -> str:
    """Planes that the page windows by itself: the differences of successive int16 values, deflated, in base 64."""
    divisor = _DIVISORS.get(str(cache.recipe.window), np.iinfo(cache.recipe.dtype).max / 255)
    planes = [Image.fromarray(cache[row].astype(np.float32)).resize(size, Image.Resampling.BILINEAR) for row in rows]
    values = np.rint(np.array(planes) / divisor).astype(np.int32).ravel()
    return deflated(np.diff(values, prepend=0).astype("<i2"))


def scale_of(recipe: Recipe) -> dict[str, object]:
    """For `packed_values`: the value that 0 stands for, the step to the next, and their unit."""
    window = str(recipe.window)
    if window not in SCALES:
        return {"low": 0, "step": 1, "unit": ""}
    return {"low": SCALES[window].low, "step": _DIVISORS[window] / SCALES[window].steps, "unit": window.upper()}


def deflated(values: NDArray) -> str:
    return base64.b64encode(imagecodecs.deflate_encode(values.tobytes(), level=2)).decode()


def shortened(value: object) -> str:
    """A user's text as a page shows it: printable, and without its middle if it is very long."""
    text = str(value)
    return printable(text if len(text) <= 300 else f"{text[:150]}…{text[-150:]}")


def contact_sheet(tiles: Sequence[Tile], columns: int, title: str, legend: Mapping[str, Colour]) -> Image.Image:
    """A grid of captioned tiles, between a title and the names of classes in their colours."""
    font = ImageFont.load_default(12)
    cell = (SIDE + _MARGIN, SIDE + 2 * _LINE + _MARGIN + 4)
    across = max(columns, 2)
    bottom = math.ceil(len(tiles) / columns) * cell[1] + 2 * _LINE + 4
    size = across * cell[0] + _MARGIN, bottom + math.ceil(len(legend) / across) * (_LINE + 4)
    sheet = Image.new("RGB", size, "#1b1f24")
    draw = ImageDraw.Draw(sheet)

    def write(x: int, y: int, text: str, width: int, colour: str | Colour, keep_end: bool = False) -> None:
        text = printable(text)[-200:] if keep_end else printable(text)[:400]
        while draw.textlength(text, font) > width:
            text = "..." + text[4:] if keep_end else text[:-4] + "..."
        draw.text((x, y), text, colour, font)

    write(_MARGIN, _MARGIN, title, size[0] - 2 * _MARGIN, "white")
    for place, (image, caption, remark) in enumerate(tiles):
        x = _MARGIN + place % columns * cell[0]
        y = 2 * _LINE + 4 + place // columns * cell[1]
        zoom = SIDE / max(image.size)
        image = image.resize(
            (max(1, round(image.width * zoom)), max(1, round(image.height * zoom))), Image.Resampling.NEAREST
        )
        sheet.paste(image, (x + (SIDE - image.width) // 2, y + (SIDE - image.height) // 2))
        write(x, y + SIDE + 3, caption, SIDE, "#d7dde4", keep_end=True)
        write(x, y + SIDE + 3 + _LINE, remark, SIDE, "#f0b849")
    for place, (name, colour) in enumerate(legend.items()):
        write(_MARGIN + place % across * cell[0], bottom + place // across * (_LINE + 4), name, SIDE, colour)
    return sheet
