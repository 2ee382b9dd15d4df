"""Choosing between the previews: of a cache or of recipes, as a page or as a sheet."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from dicomprep.cache.manifest import is_cache
from dicomprep.cache.reader import Cache
from dicomprep.disk import replacing
from dicomprep.errors import DicomprepError, SettingError, whole
from dicomprep.pipeline.selection import Selection, Words
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.preview.choose import choose_rows
from dicomprep.preview.compare import compare
from dicomprep.preview.page import cache_page, comparison_page
from dicomprep.preview.pictures import HU_NOTE, Tile, contact_sheet, picture
from dicomprep.recipe import Recipe
from dicomprep.sources.access import Access


def write_preview(
    sources: Sequence[str],
    path: Path,
    recipes: Sequence[str],
    most: int | None,
    formats: Words,
    options: dict[str, Any],
) -> None:
    if path.suffix.lower() not in (".html", ".htm", ".png"):
        raise SettingError(f"The preview {path} must end in .html for a page, or .png for a sheet.")
    as_sheet = path.suffix.lower() == ".png"
    most = None if most is None else whole("--count", most)
    if not any(is_cache(Path(source)) for source in sources):
        job = Job(Recipe(), selection=Selection.parse(formats), access=Access(options))
        result = _comparison(sources, {name: Recipe.load(name) for name in recipes}, most or 6, job, as_sheet)
    elif len(sources) > 1 or recipes:
        raise SettingError("A cache is previewed alone, with its own recipe. To try recipes, name its sources.")
    else:
        result = _sheet(Cache(sources[0]), most or 48) if as_sheet else cache_page(Cache(sources[0]), most or 400)
    with replacing(path) as temporary:
        if isinstance(result, str):
            temporary.write_text(result, "utf-8")
        else:
            result.save(temporary, "PNG")


def _sheet(cache: Cache, most: int) -> Image.Image:
    tiles = [
        Tile(picture(cache[r["row"]], cache.recipe), r["path"], ", ".join([f"row {r['row']}", *r["flags"]]))
        for r in choose_rows(cache, most)
    ]
    if not tiles:
        raise DicomprepError(f"{cache.path} holds no image. A .html preview shows what was skipped.")
    title = f"{len(tiles):,} of {len(cache):,} images. {cache.recipe}. {HU_NOTE * (cache.recipe.window == 'hu')}"
    return contact_sheet(tiles, min(len(tiles), math.ceil(math.sqrt(len(tiles) * 4 / 3))), title)


def _comparison(
    sources: Sequence[str], recipes: dict[str, Recipe], most: int, job: Job, as_sheet: bool
) -> Image.Image | str:
    recipes = recipes or {"default": Recipe()}
    files = compare(sources, recipes, most, job)
    notes = ["Files picked at random."] + [HU_NOTE] * any(recipe.window == "hu" for recipe in recipes.values())
    notes += ["Each file is ranged alone here, not with its stack."] * any(
        r.scope == "series" for r in recipes.values()
    )
    if not as_sheet:
        return comparison_page({name: repr(recipe) for name, recipe in recipes.items()}, files, " ".join(notes))
    tiles = [Tile(t.picture, path, f"{t.caption}: {t.remark}") for path, row in files.items() for t in row]
    return contact_sheet(tiles, len(recipes) if len(recipes) > 1 else min(len(tiles), 3), " ".join(notes))
