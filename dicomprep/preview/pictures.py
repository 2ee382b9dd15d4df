"""Planes as pictures for a screen."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dicomprep.pixels.curves import window
from dicomprep.pixels.units import to_hu
from dicomprep.recipe import CT_WINDOWS, Recipe
from dicomprep.text import printable

SIDE = 224
HU_NOTE = "Hounsfield units are shown in the soft-tissue window (centre 40, width 400)."
_MARGIN = 10
_LINE = 16


class Tile(NamedTuple):
    picture: Image.Image
    caption: str
    remark: str = ""


def picture(plane: np.ndarray, recipe: Recipe, side: int = SIDE) -> Image.Image:
    """Eight bits, no larger than `side`. Its tones are the plane's own, unless those are Hounsfield units."""
    unit = (
        window(*CT_WINDOWS["soft-tissue"])(to_hu(plane)) if recipe.window == "hu" else plane / np.iinfo(plane.dtype).max
    )
    image = Image.fromarray(np.rint(unit * 255).astype(np.uint8))
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    return image


def data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def contact_sheet(tiles: Sequence[Tile], columns: int, title: str) -> Image.Image:
    """A grid of captioned tiles under a title."""
    font = ImageFont.load_default(12)
    cell = (SIDE + _MARGIN, SIDE + 2 * _LINE + _MARGIN + 4)
    size = max(columns, 2) * cell[0] + _MARGIN, -(-len(tiles) // columns) * cell[1] + 2 * _LINE + 4
    sheet = Image.new("RGB", size, "#1b1f24")
    draw = ImageDraw.Draw(sheet)

    def write(x: int, y: int, text: str, width: int, colour: str, keep_end: bool = False) -> None:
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
    return sheet
