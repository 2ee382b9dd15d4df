"""Which rows of a cache to show, and in what order."""

from itertools import chain, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dicomprep.cache.grouping import COLUMNS, group_rows
from dicomprep.cache.reader import Cache
from dicomprep.cache.records import Record
from dicomprep.cache.stacks import Stack
from dicomprep.glossary import FLAGS

OUTLIER = "outlier"
MEANINGS = FLAGS | {OUTLIER: "far brighter, darker or flatter than other images of its modality"}
#: Flags that whole archives carry as a matter of course. They rank below the others.
ROUTINE = ("guessed-window", "lossy")
_UNUSUAL = 5.0  # robust standard deviations


def choose_rows(cache: Cache, most: int, marked: NDArray[np.int64]) -> list[Record]:
    """Index records, the flagged and outlying first. Each flag, each modality and the `marked` rows get a turn."""
    index = cache.columns("row", "modality", "flags", "mean", "std").combine_chunks()
    rng = np.random.default_rng(0)
    live = np.zeros(len(cache), bool)
    live[cache.rows] = True

    def some(rows: np.ndarray) -> list[int]:
        rows = rows[live[rows]]
        return rng.choice(rows, min(most, len(rows)), replace=False).tolist()

    names = pc.list_flatten(index["flags"])
    owners = pc.list_parent_indices(index["flags"])
    flagged = {flag: some(owners.filter(pc.equal(names, flag)).to_numpy()) for flag in FLAGS}
    modalities = [rows[live[rows]] for rows in _rows_by_value(index["modality"])]
    oddness = _oddness(index, modalities) * live
    outliers = np.flatnonzero(oddness > _UNUSUAL)
    outliers = outliers[np.argsort(-oddness[outliers], kind="stable")][:most].tolist()
    urgent = _in_turn([outliers, *(rows for flag, rows in flagged.items() if flag not in ROUTINE)])
    usual = _in_turn([some(marked), *map(some, modalities), *(flagged[flag] for flag in ROUTINE)])
    rows = list(dict.fromkeys([*urgent[: -(-2 * most // 3)], *usual, *urgent]))[:most]
    shown = ("row", "path", "frame", "modality", "flags", "source_height", "source_width", "window_rule")
    records = cache.columns(*shown, "window_low", "window_high").take(pa.array(rows, pa.int64())).to_pylist()
    for record in records:
        record["flags"] += [OUTLIER] * bool(oddness[record["row"]] > _UNUSUAL)
    turn = {row: place for place, row in enumerate(urgent)}
    return sorted(
        records, key=lambda r: (set(r["flags"]) <= set(ROUTINE), not r["flags"], turn.get(r["row"], most), r["row"])
    )


def _in_turn(lists: list[list[int]]) -> list[int]:
    return list(dict.fromkeys(row for row in chain.from_iterable(zip_longest(*lists)) if row is not None))


def _rows_by_value(column: pa.ChunkedArray) -> list[np.ndarray]:
    codes = column.fill_null("").combine_chunks().dictionary_encode().indices.to_numpy()
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)


def _oddness(index: pa.Table, groups: list[np.ndarray]) -> np.ndarray:
    """How far each plane's mean or deviation lies from its group's median."""
    values = np.stack([index["mean"].to_numpy(), index["std"].to_numpy()], axis=1)
    oddness = np.zeros(len(index))
    for rows in groups:
        if len(rows) >= 8:
            middle = np.median(values[rows], axis=0)
            distances = np.abs(values[rows] - middle)
            spread = 1.4826 * np.median(distances, axis=0) + 0.02 * middle + 1e-9
            oddness[rows] = (distances / spread).max(axis=1)
    return oddness


def choose_stacks(cache: Cache, most: int, marked: NDArray[np.int64]) -> list[Stack]:
    """The longest stack of each of the longest series, without grouping the whole cache. `marked` rows go first."""
    index = cache.columns(*COLUMNS)
    index = index if len(cache.rows) == len(cache) else index.take(cache.rows)
    series = pc.coalesce(index["series_uid"], index["path"])
    counts = series.value_counts()
    stacks = []
    lengths = counts.field("counts").to_numpy()
    has_marks = pc.is_in(counts.field("values"), series.filter(np.isin(index["row"], marked)).unique())
    unmarked = ~has_marks.to_numpy(zero_copy_only=False) | (lengths == 1)

    def rank(stack: Stack) -> tuple[bool, bool, int]:
        return not np.isin(stack.rows, marked).any(), not stack.gaps, -len(stack)

    for place in np.lexsort((-lengths, unmarked))[: 4 * most]:
        records = index.filter(pc.equal(series, counts.field("values")[int(place)])).slice(0, 20_000).to_pylist()
        stacks.append(min(group_rows(records).stacks, key=lambda stack: (len(stack) == 1, rank(stack))))
    return sorted((stack for stack in stacks if len(stack) > 1), key=rank)[:most]
