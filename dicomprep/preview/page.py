"""Self-contained HTML pages. All text from files goes through `_text`, so it stays text."""

import base64
import hashlib
import html
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from dicomprep.cache.reader import Cache
from dicomprep.cache.stacks import Stack
from dicomprep.cache.summary import Summary
from dicomprep.glossary import FAILURES, REASONS
from dicomprep.pixels.units import to_hu
from dicomprep.preview.choose import MEANINGS, ROUTINE, choose_rows, choose_stacks
from dicomprep.preview.pictures import HU_NOTE, Tile, data_url, picture
from dicomprep.text import byte_size, count, printable

_GRID_BYTES = 9_000_000
_STACK_BYTES = 1_200_000  # with three stacks, these keep a page under 15 MB
_SLICES = 64
_SKIPS_LISTED = 50
_BINS = 64


def _text(value: object) -> str:
    text = str(value)
    return html.escape(printable(text if len(text) <= 300 else f"{text[:150]}…{text[-150:]}"))


def _document(title: str, body: str) -> str:
    style, script = (Path(__file__).with_name(name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{_text(title)}</title><style>{style}</style></head>
<body><main>{body}
<footer>Made by dicomprep, which is not a medical device. The pictures are reduced copies and not for diagnosis.
They and the file names may identify patients.</footer></main><script>{script}</script></body></html>
"""


def cache_page(cache: Cache, most: int) -> str:
    summary = Summary.of(cache)
    records = choose_rows(cache, most)
    height, width = cache.recipe.shape
    facts = {
        "images": f"{summary.rows:,}",
        "patients": f"{summary.patients:,}",
        "series": f"{summary.series:,}",
        cache.recipe.dtype: f"{height} × {width}",
        "on disk": byte_size(summary.bytes),
        "files skipped": f"{sum(summary.skipped.values()):,}",
    }
    settings = "".join(f"<li>{name} <b>{_text(value)}</b></li>" for name, value in cache.recipe.to_dict().items())
    body = f"""<header><p class="quiet">What the model will see</p><h1>{_text(cache.path.name)}</h1>
<ul class="facts">{"".join(f"<li><b>{value}</b>{name}</li>" for name, value in facts.items())}</ul>
<ul class="recipe"><li>Recipe:</li>{settings}</ul></header>
<div class="cards">{_bars("Modality", summary.modalities)}{_bars("Source size", summary.source_sizes)}
{_bars("Window rule", summary.window_rules)}{_histogram(cache)}</div>
{_flags(summary.flags, records)}{_grid(cache, records)}{_stacks(cache)}{_skips(cache, summary.skipped)}"""
    return _document(f"{cache.path.name}: preview", body)


def _bars(title: str, counts: Mapping[str, int], most: int = 6) -> str:
    shown = list(counts.items())[:most]
    if len(counts) > most:
        shown[-1] = f"{len(counts) - most + 1:,} others", sum(list(counts.values())[most - 1 :])
    top = max((number for _, number in shown), default=1)
    lines = "".join(
        f'<tr><th>{_text(name)}</th><td><i style="width:{100 * number / top:.1f}%"></i></td><td>{number:,}</td></tr>'
        for name, number in shown
    )
    return f'<section class="card"><h2>{title}</h2><table class="bars">{lines}</table></section>'


def _histogram(cache: Cache) -> str:
    live = cache.rows
    in_hu = cache.recipe.window == "hu"
    rows = np.random.default_rng(0).choice(live, min(len(live), 256), replace=False)
    low, high = (-1024, 2048) if in_hu else (0, np.iinfo(cache.recipe.dtype).max)
    counts = np.zeros(_BINS)
    stride = max(1, max(cache.recipe.shape) // 256)
    for row in rows.tolist():
        plane = cache[row][::stride, ::stride]
        counts += np.histogram((to_hu(plane) if in_hu else plane).clip(low, high), _BINS, (low, high + 1))[0]
    heights = 100 * np.sqrt(counts / max(counts.max(), 1))
    bars = "".join(
        f'<i style="height:{height:.1f}%" title="{number / max(counts.sum(), 1):.2%}"></i>'
        for height, number in zip(heights, counts, strict=True)
    )
    unit = " HU" * in_hu
    sample = f"{len(rows)} random" if len(rows) < len(live) else "all"
    return f"""<section class="card"><h2>Intensity</h2><div class="histogram">{bars}</div>
<p class="axis"><span>{low:,}{unit}</span><span>{sample} images, square-root scale</span><span>{high:,}{unit}</span></p>
</section>"""


def _chip(flag: str) -> str:
    kind = "chip routine" if flag in ROUTINE else "chip"
    return f'<span class="{kind}" title="{_text(MEANINGS.get(flag, ""))}">{_text(flag)}</span>'


def _flags(counts: Mapping[str, int], records: Sequence[Mapping[str, Any]]) -> str:
    unlisted = {flag: "" for record in records for flag in record["flags"] if flag not in counts}
    lines = "".join(
        f"<tr><td>{number}</td><td>{_chip(flag)}</td><td>{_text(MEANINGS.get(flag, ''))}</td></tr>"
        for flag, number in ({flag: f"{number:,}" for flag, number in counts.items()} | unlisted).items()
    )
    return f'<section><h2>Flags</h2><table class="flags">{lines}</table></section>' if lines else ""


def _grid(cache: Cache, records: Sequence[Mapping[str, Any]]) -> str:
    figures = []
    size = 0
    for record in records:
        figures.append(_figure(cache, record))
        if (size := size + len(figures[-1].encode())) > _GRID_BYTES:
            break
    shown = records[: len(figures)]

    def choice(name: str, values: Iterable[str]) -> str:
        options = "".join(f'<option value="{_text(v)}">{_text(v)}</option>' for v in sorted(set(values)))
        return f'<label>{name.title()} <select id="{name}"><option value="">all</option>{options}</select></label>'

    notes = ["Flagged and outlying images come first. Click one to enlarge it."]
    if len(shown) < len(cache.rows):
        notes.insert(0, f"This is a sample: {len(shown):,} of {count(len(cache), 'image')}.")
    notes += [HU_NOTE] * (cache.recipe.window == "hu")
    return f"""<section><h2>Images</h2><p class="quiet">{" ".join(notes)}</p>
<p class="filters">{choice("flag", (flag for record in shown for flag in record["flags"]))}
{choice("modality", (record["modality"] or "unknown" for record in shown))}<span id="shown" class="quiet"></span></p>
<div class="grid" id="grid">{"".join(figures)}</div></section><dialog id="zoom"></dialog>"""


def _figure(cache: Cache, record: Mapping[str, Any]) -> str:
    modality = _text(record["modality"] or "unknown")
    row = record["row"]
    path = _text(record["path"])
    span = "" if record["window_low"] is None else f" {record['window_low']:.7g} to {record['window_high']:.7g}"
    frame = f", frame {record['frame']}" if record["frame"] else ""
    return f"""<figure data-flags="{_text(" ".join(record["flags"]))}" data-modality="{modality}" tabindex="0">
<img loading="lazy" alt="Row {row}" src="{data_url(picture(cache[row], cache.recipe))}"><figcaption>
<b>Row {row}</b> {modality}, {record["source_height"]} × {record["source_width"]}{frame}
<span class="path" title="{path}"><bdi>{path}</bdi></span>
<span class="quiet">{_text(record["window_rule"])}{span}</span>
<span class="chips">{"".join(map(_chip, record["flags"]))}</span></figcaption></figure>"""


def _stacks(cache: Cache) -> str:
    viewers = "".join(_viewer(cache, stack) for stack in choose_stacks(cache, 3))
    note = '<p class="quiet">The longest ones, in spatial order. Drag a slider to go through the slices.</p>'
    return f'<section><h2>Stacks</h2>{note}<div class="stacks">{viewers}</div></section>' if viewers else ""


def _viewer(cache: Cache, stack: Stack) -> str:
    shown = min(len(stack), _SLICES)
    while True:
        places = np.linspace(0, len(stack) - 1, shown).round().astype(int).tolist()
        urls = [data_url(picture(cache[stack.rows[place]], cache.recipe, 320)) for place in places]
        if (size := sum(map(len, urls))) <= _STACK_BYTES:
            break
        shown = max(2, shown * _STACK_BYTES // size - 1)
    images = "".join(
        f'<img hidden alt="Slice {place + 1} of {len(stack)}, row {stack.rows[place]}" src="{url}">'
        for place, url in zip(places, urls, strict=True)
    )
    record = cache.columns("path", "modality").slice(stack.rows[0], 1).to_pylist()[0]
    about = [record["modality"] or "unknown", count(len(stack), "slice") + f" ({shown} shown)" * (shown < len(stack))]
    if stack.gaps:
        about.append(f"{stack.spacing:.3g} mm apart" + ", unevenly" * (not stack.even))
        about += [f"tilted {stack.tilt:.1f}°"] * ((stack.tilt or 0) >= 0.1)
    return f"""<figure class="stack">{images}
<input type="range" aria-label="Slice" min="0" max="{shown - 1}" value="{shown // 2}"><figcaption><output></output>
<span>{_text(", ".join(about))}</span>
<span class="path"><bdi>{_text(record["path"])}</bdi></span></figcaption></figure>"""


def _skips(cache: Cache, counts: Mapping[str, int]) -> str:
    groups = []
    for reason, number in sorted(counts.items(), key=lambda pair: pair[0] not in FAILURES):
        skips = cache.skipped.filter(pc.equal(cache.skipped["reason"], reason)).slice(0, _SKIPS_LISTED).to_pylist()
        lines = "".join(f"<tr><td>{_text(skip['path'])}</td><td>{_text(skip['detail'])}</td></tr>" for skip in skips)
        more = f'<p class="quiet">and {number - len(skips):,} more: dicomprep info --skipped lists all</p>'
        groups.append(
            f"<details{' open' * (reason in FAILURES)}><summary><b>{number:,} {_text(reason)}</b> "
            f'<span class="quiet">{_text(REASONS.get(reason, ""))}</span></summary>'
            f'<table class="skips">{lines}</table>{more * (number > len(skips))}</details>'
        )
    return f'<section id="skipped"><h2>Skipped files</h2>{"".join(groups) or "<p>None.</p>"}</section>'


def comparison_page(headings: Mapping[str, str], files: Mapping[str, Sequence[Tile]], note: str) -> str:
    """A column for each recipe, under its name and settings, and a line for each file."""
    head = "".join(f'<th>{_text(name)}<p class="quiet">{_text(about)}</p></th>' for name, about in headings.items())
    lines = "".join(
        f'<tr><th colspan="{len(tiles)}" class="file">{_text(path)}</th></tr><tr>'
        + "".join(
            f'<td><img alt="" src="{data_url(t.picture)}"><p class="quiet">{_text(t.remark)}</p></td>' for t in tiles
        )
        + "</tr>"
        for path, tiles in files.items()
    )
    body = f'<header><h1>Recipes side by side</h1><p class="quiet">{_text(note)}</p></header>'
    return _document("Recipes side by side", f'{body}<table class="comparison"><tr>{head}</tr>{lines}</table>')
