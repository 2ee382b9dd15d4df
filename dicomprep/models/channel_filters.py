"""Matching series to a segmenter's channels, by filters that are learnt from its training rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from dicomprep.arrays import Rows
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.conditions import parse_conditions
from dicomprep.cache.reader import Cache
from dicomprep.errors import SettingError
from dicomprep.recipe import Recipe

_DISTINGUISHING_COLUMNS = ("modality", "echo", "series_description")  # in the order in which they are tried


@dataclass
class Input:
    """One input series of a segmenter: its preprocessing, and the filter that finds it among new images.

    Attributes:
        values: By index column, the values that its rows may have.
        where: A test that they pass too, as `--where` takes it.
    """

    recipe: Recipe
    transform: BatchTransform
    values: dict[str, list]
    where: str | None

    def rows_in(self, cache: Cache) -> Rows:
        """The rows of a cache that pass this input's filter."""
        rows = cache.rows
        for column, values in self.values.items():
            rows = rows[np.array([value in values for value in cache.columns(column)[0].take(rows).to_pylist()], bool)]
        return cache.select(self.where, rows=rows) if self.where else rows

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"recipe": self.recipe.to_dict(), "transform": self.transform.to_dict()}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Input":
        transform = BatchTransform.from_dict(saved["transform"]).float()
        return cls(Recipe(**saved["recipe"]), transform, saved["values"], saved["where"])


def learn_inputs(trained: list[tuple[Cache, BatchTransform, Rows]], where: Sequence[str | None] | None) -> list[Input]:
    """Derive each input's filter from its training rows, using only the columns that distinguish it from the others."""
    tests = [None] * len(trained) if where is None else [where] if isinstance(where, str) else list(where)
    if len(tests) != len(trained):
        raise SettingError(f"where needs a test or None for each of the {len(trained)} series, not {where!r}.")
    for test in filter(None, tests):
        parse_conditions(test)
    seen = [
        {name: cache.columns(name)[0].take(rows).unique().to_pylist() for name in _DISTINGUISHING_COLUMNS}
        for cache, _, rows in trained
    ]
    for column_values in seen:
        column_values["modality"] = [name for name in column_values["modality"] if name != "SEG"]
    series = [set(cache.columns("series_uid")[0].take(rows).unique().to_pylist()) for cache, _, rows in trained]
    needed = [{"modality"} for _ in trained]
    for one, other in combinations(range(len(trained)), 2):
        distinguishing = next(
            (name for name in _DISTINGUISHING_COLUMNS if not set(seen[one][name]) & set(seen[other][name])), None
        )
        is_one_series = series[one] == series[other] and trained[one][0].recipe != trained[other][0].recipe
        if distinguishing is None and not is_one_series and not (tests[one] and tests[other]):
            raise SettingError(
                f"Series {one} and {other} of the input share a modality, an echo and a description, so new images "
                "couldn't be told apart. Give rows= for the first, or a test for each, as in "
                "where=['SeriesDescription=*T1*', 'SeriesDescription=*T2*']."
            )
        for number in (one, other):
            needed[number] |= {distinguishing} if distinguishing and not tests[number] else set()
    return [
        Input(cache.recipe, transform, {name: column_values[name] for name in sorted(names)}, test)
        for (cache, transform, _), column_values, names, test in zip(trained, seen, needed, tests, strict=True)
    ]
