"""Choosing the stacks that a segmenter is shown, each with its partners in the further series."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dicomprep.arrays import Rows
from dicomprep.batches.partners import AMBIGUOUS, NONE, SEVERAL, Partner, find_partners, why_unpaired
from dicomprep.cache.conditions import OF_A_STUDY, Condition, split_commas
from dicomprep.cache.reader import Cache
from dicomprep.cache.stacks import Stack
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.models import inputs, obstacles
from dicomprep.models.channel_filters import Input
from dicomprep.models.inputs import Inputs
from dicomprep.models.left_out import LeftOut
from dicomprep.models.obstacles import Obstacle, Obstacles, Units
from dicomprep.recipe import differences

_WITHOUT_THE_FIRST = Obstacle("without the first series", is_failure=False)


class StackChoice(NamedTuple):
    """Finds a segmenter's stacks among some sources, and notes those that are left out."""

    series: list[Input]  #: the first, and then the further channels
    needs_volumes: bool  #: of the first series too, as patches do
    left_out: LeftOut

    @contextmanager
    def opened(
        self, sources: object, rows: ArrayLike | None, filters: Sequence[Condition], options: dict[str, Any]
    ) -> Iterator[tuple[Cache, list[Stack], list[Partner]]]:
        """Yield the first series' cache, its stacks that can be segmented, and their partners in each further series.

        A stack is taken whole if any of its rows is among `rows` and passes the filters.
        """
        sources = inputs.as_list(sources)
        caches = inputs.caches_among(sources, options)
        accounts = [LeftOut() for _ in self.series]
        found: list[Inputs] = []
        with ExitStack() as stack:
            for series, account in zip(self.series, accounts, strict=True):
                given: Any = _cache_for(series, caches) if caches else sources
                formats = [*split_commas(options.get("formats")), *series.formats]
                settings: dict[str, Any] = options | {
                    "rows": rows,
                    "filters": filters,
                    "whole_stacks": True,
                    "formats": formats,
                }
                if found:  # a partner shares no more than its study, and under `on` not even that
                    shared = [test for test in filters if test.keyword in OF_A_STUDY and not series.on]
                    settings |= {"rows": None, "filters": shared}
                opening = inputs.opened(given, series.recipe, series.population, account, **settings)
                found.append(stack.enter_context(opening))
                series.transform.check_predicting_on(found[-1].cache)
            self._merge(accounts, found)
            first, *others = found
            chosen = first.rows
            partners = [
                find_partners(first.cache, chosen, other.cache, other.rows, series.on)
                for other, series in zip(others, self.series[1:], strict=True)
            ]
            stacks = self._usable_stacks(found, chosen, partners)
            if rows is None and not filters:
                for other, partner in zip(others, partners, strict=True):
                    self._note(other.cache, dict.fromkeys(_unused(other, partner).tolist(), _WITHOUT_THE_FIRST))
            yield first.cache, stacks, partners

    def _merge(self, accounts: list[LeftOut], found: list[Inputs]) -> None:
        """Note what all series have left out: each file that failed, and the images that none of them is for."""
        taken = {path for other in found[1:] for path in inputs.paths_of(other.cache, other.rows)}
        failures = {omission.name: omission for account in accounts for omission in account.failures}
        others = [omission for omission in accounts[0].omissions if omission.unit == "image"]
        others = [omission for omission in others if omission.name not in taken and omission.name not in failures]
        for series, account in zip(
            self.series[1:], accounts[1:], strict=True
        ):  # which knows better why it left one out
            by_name = {omission.name: omission for omission in account.omissions}
            modalities = series.population.modalities or ()
            others = [by_name.get(one.name, one) if one.reason in modalities else one for one in others]
        self.left_out.omissions += [*failures.values(), *others]
        if others:
            self.left_out.purpose = f"{self.purpose} allow= or --allow replaces a test of an attribute."

    @property
    def purpose(self) -> str:
        """What the model takes, as a sentence."""
        return f"The model takes {' with '.join(series.describe() for series in self.series)}."

    def _note(self, cache: Cache, blocked: Obstacles) -> None:
        self.left_out.omissions += obstacles.omissions_of(cache, blocked, "stack")

    def _usable_stacks(self, found: list[Inputs], rows: Rows, partners: list[Partner]) -> list[Stack]:
        cache = found[0].cache
        index = cache.stack_index
        blocked = list(map(_obstacles_by_stack, found, self.series))
        stacks = []
        noted = {}
        for row in rows[np.unique(index.number[rows], return_index=True)[1]].tolist():
            paired = [(cache, row), *((other, int(of_rows[row])) for other, of_rows in partners)]
            if obstacle := self._obstacle(paired, blocked):
                noted[row] = obstacle
            else:
                stacks.append(index.stack_of(row))
        self._note(cache, noted)
        return stacks

    def _obstacle(self, paired: list[tuple[Cache, int]], blocked: list[Obstacles]) -> Obstacle | None:
        """Why a stack can't be segmented, if it can't. `paired` has a row of it and of each partner, or a reason."""
        for number, ((cache, row), series) in enumerate(zip(paired, self.series, strict=True)):
            if row < 0:
                return _unpaired(number, series, row)
            if obstacle := blocked[number].get(cache.stack_index.number.item(row)):
                return obstacle
            try:
                if number or self.needs_volumes:
                    cache.stack_index.volume_of(row)
            except DicomprepError:
                return obstacles.NO_VOLUME
        return None


def _unpaired(number: int, series: Input, reason: int) -> Obstacle:
    """The obstacle of a stack that has no partner in one of the further series."""
    if reason == NONE:
        return Obstacle("without a channel", f"it has no usable series {number}: {series.describe()}", is_failure=False)
    why = why_unpaired(reason, series.on)
    mend = f". Choose one with allow= or --allow, as in '{number}:SeriesDescription=*AC'" if reason == SEVERAL else ""
    return Obstacle(why, f"a stack {why} for series {number}, {series.describe()}{mend}", is_failure=False)


def _obstacles_by_stack(found: Inputs, series: Input) -> Obstacles:
    cache = found.cache
    rows = found.rows
    by_row = obstacles.of_stacks(cache, rows, series.transform, is_one_sample=False)
    by_row |= obstacles.of_failed_files(cache, rows, Units.of_stacks(cache), found.wanted)
    return {cache.stack_index.number.item(row): obstacle for row, obstacle in by_row.items()}


def _cache_for(series: Input, caches: list[Cache]) -> Cache:
    """The one among some caches that has a series under its recipe."""
    fitting = [cache for cache in caches if cache.recipe == series.recipe]
    if not fitting:
        raise DicomprepError(
            f"No cache has the recipe of the model's {series.describe()}: "
            f"{differences(caches[0].recipe, series.recipe)}. Give a cache for each series, or the DICOM files."
        )
    holding = [cache for cache in fitting if series.population.rows_in(cache).size] if len(fitting) > 1 else fitting
    if len(holding) > 1:
        raise SettingError(f"{holding[0].path} and {holding[1].path} hold the same kind of series. Give one of them.")
    return (holding or fitting)[0]


def _unused(other: Inputs, partner: Partner) -> Rows:
    """A row of each stack of a further series that was paired with none; but no row if any pairing was unclear."""
    if np.isin(partner.rows, list(AMBIGUOUS)).any():
        return other.rows[:0]
    stacks = other.cache.stack_index.number
    rows = other.rows[~np.isin(stacks[other.rows], stacks[partner.rows[partner.rows >= 0]])]
    return rows[np.unique(stacks[rows], return_index=True)[1]]
