"""Self-contained HTML pages, from the templates beside this file."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np
import pyarrow.compute as pc
from markupsafe import Markup

from dicomprep.cache.reader import Cache
from dicomprep.cache.records import Record
from dicomprep.cache.summary import Summary
from dicomprep.export.colours import PALETTE
from dicomprep.glossary import FAILURES, REASONS
from dicomprep.pixels.units import to_units
from dicomprep.preview.choose import MEANINGS, ROUTINE, choose_rows, choose_stacks
from dicomprep.preview.overlay import EDGE, TINT, Overlay
from dicomprep.preview.pictures import Display, Tile, data_url
from dicomprep.preview.series import pack_series
from dicomprep.text import byte_size, count, printable

_FOLDER = Path(__file__).parent
#: Of the pictures in the grid, and of those and the stacks together. The rest of a page fits into 2 MB.
_GRID_BYTES = 7_000_000
_PICTURE_BYTES = 13_000_000
_STACKS = 3
_SKIPS_LISTED = 50
_BARS = 6
_BINS = 64
_HISTOGRAM_RANGES = {"hu": (-1024, 2048), "suv": (0, 20)}


def _plain(value: object) -> object:
    """Whatever a template writes is shortened and made printable. Jinja then escapes it, so it stays text."""
    if isinstance(value, Markup):
        return value
    text = str(value)
    return printable(text if len(text) <= 300 else f"{text[:150]}…{text[-150:]}")


def _render(template: str, **values: object) -> str:
    loader = jinja2.FileSystemLoader(_FOLDER)
    templates = jinja2.Environment(loader=loader, autoescape=True, finalize=_plain, undefined=jinja2.StrictUndefined)
    templates.filters |= {"thousands": "{:,}".format, "count": count, "bytes": byte_size, "data_url": data_url}
    style = (_FOLDER / "page.css").read_text("utf-8")
    script = "".join((_FOLDER / name).read_text("utf-8") for name in ("page.js", "series.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return templates.get_template(template).render(style=style, script=script, digest=digest, **values)


def cache_page(cache: Cache, most: int, display: Display | None = None, overlay: Overlay | None = None) -> str:
    """A report on a cache, with up to `most` of its images."""
    display = display or Display(cache.recipe)
    overlay = overlay or Overlay(cache, None)
    summary = Summary.of(cache)
    figures = _figures(cache, choose_rows(cache, most, overlay.rows), display, overlay)
    room = _PICTURE_BYTES - sum(len(figure["url"]) for figure in figures)
    stacks = choose_stacks(cache, _STACKS, overlay.rows)
    charts = {"Modality": summary.modalities, "Source size": summary.source_sizes, "Window rule": summary.window_rules}
    return _render(
        "cache.html",
        cache=cache,
        summary=summary,
        charts={title: _bars(counts) for title, counts in charts.items()},
        histogram=_histogram(cache, display.units),
        figures=figures,
        flags=sorted({flag for figure in figures for flag in figure["flags"]}),
        series=[pack_series(cache, stack, overlay, room // len(stacks)) for stack in stacks],
        skips={reason: _skips(cache, reason) for reason in sorted(summary.skipped, key=lambda r: r not in FAILURES)},
        display=display,
        legend=overlay.legend,
        paint={"palette": PALETTE, "edge": EDGE, "tint": TINT},
        words={"flags": MEANINGS, "routine": ROUTINE, "reasons": REASONS, "failures": FAILURES},
    )


def comparison_page(headings: Mapping[str, str], files: Mapping[str, Sequence[Tile]], note: str) -> str:
    """A column for each recipe, under its name and settings, and a line for each file."""
    return _render("comparison.html", headings=headings, files=files, note=note)


def _figures(cache: Cache, records: list[Record], display: Display, overlay: Overlay) -> list[Record]:
    """The first records, as many as there is room for, each with its picture and captions."""
    figures = []
    size = 0
    for record in records:
        row = record["row"]
        url = data_url(overlay.draw(row, display.picture(cache[row])))
        size += len(url) + 1000  # and its markup
        if size > _GRID_BYTES:
            break
        modality = record["modality"] or "unknown"
        figures.append(record | {"url": url, "modality": modality, "captions": overlay.captions(row)})
    return figures


def _bars(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    bars = list(counts.items())
    if len(bars) <= _BARS:
        return bars
    others = bars[_BARS - 1 :]
    return [*bars[: _BARS - 1], (f"{len(others):,} others", sum(number for _, number in others))]


def _histogram(cache: Cache, units: str | None) -> dict[str, object]:
    live = cache.rows
    rows = np.random.default_rng(0).choice(live, min(len(live), 256), replace=False)
    low, high = _HISTOGRAM_RANGES[units] if units else (0, np.iinfo(cache.recipe.dtype).max)
    counts = np.zeros(_BINS)
    stride = max(1, max(cache.recipe.shape) // 256)
    for row in rows.tolist():
        plane = cache[row][::stride, ::stride]
        values = to_units(plane, units) if units else plane
        counts += np.histogram(values.clip(low, high), _BINS, (low, high + (units != "suv")))[0]
    return {
        "bars": list(zip(np.sqrt(counts / max(counts.max(), 1)), counts / max(counts.sum(), 1), strict=True)),
        "ends": [f"{end:,} {(units or '').upper()}".strip() for end in (low, high)],
        "sample": f"{len(rows)} random" if len(rows) < len(live) else "all",
    }


def _skips(cache: Cache, reason: str) -> list[Record]:
    return cache.skipped.filter(pc.equal(cache.skipped["reason"], reason)).slice(0, _SKIPS_LISTED).to_pylist()
