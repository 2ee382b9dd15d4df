"""Matching series to a segmenter's channels, by filters that are learnt from its training rows."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from dicomprep.arrays import Rows
from dicomprep.batches.channels import Channel
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.conditions import PATH, Where, parse_conditions
from dicomprep.cache.reader import Cache
from dicomprep.errors import SettingError
from dicomprep.labels.patterns import case_folder, case_of, ending_of, without_suffix
from dicomprep.models.population import SERIES_COLUMNS, Population, of_modalities, series_values
from dicomprep.readers.sniff import FORMATS, VOLUMES
from dicomprep.recipe import Recipe
from dicomprep.text import printable

_DISTINGUISHING_COLUMNS = ("modality", *SERIES_COLUMNS)  # in the order of trial
_NOTED_COLUMNS = (*_DISTINGUISHING_COLUMNS, "encoding")


@dataclass
class Input:
    """One input series of a segmenter: its preprocessing, and the population that finds it among new images.

    Attributes:
        on: What it has in common with the first series, as a `Channel` has it.
        formats: Those of its training files, besides DICOM.
    """

    recipe: Recipe
    transform: BatchTransform
    population: Population
    on: tuple[str, ...]
    formats: tuple[str, ...]

    def describe(self) -> str:
        """Its population, or without a modality its files, for a message."""
        if any(self.population.modalities or ()):
            return str(self.population)
        tests = " and ".join(str(test) for test in self.population.conditions if test.keyword != "Modality")
        return f"{' or '.join(self.formats) or 'DICOM'} files" + (f" that pass {tests}" if tests else "")

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {name: getattr(self, name).to_dict() for name in ("recipe", "transform", "population")}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Input":
        transform = BatchTransform.from_dict(saved["transform"]).float()
        on, formats = (tuple(saved.get(name, ())) for name in ("on", "formats"))  # which version 1 lacks
        if "population" in saved:
            population = Population.from_dict(saved["population"])
        else:
            population = _population(saved["values"], saved["where"])
        return cls(Recipe(**saved["recipe"]), transform, population, on, formats)


def _population(values: dict[str, list], test: str | None) -> Population:
    """The population of a series that has some values in some index columns, its modality among them."""
    series = {column: series_values(column, seen) for column, seen in values.items() if column != "modality"}
    return Population((of_modalities(values["modality"]), *parse_conditions(test or ())), series)


def learn_inputs(trained: list[tuple[Channel, Rows]], where: Sequence[str | None] | None) -> list[Input]:
    """Derive each input's filter from its training rows, using only the columns that distinguish it from the others."""
    given = [None] * len(trained) if where is None else [where] if isinstance(where, str) else list(where)
    if len(given) != len(trained):
        raise SettingError(f"where needs a test or None for each of the {len(trained)} series, not {where!r}.")
    parse_conditions(filter(None, given))
    seen = [
        {name: channel.cache.columns(name)[0].take(rows).unique().to_pylist() for name in _NOTED_COLUMNS}
        for channel, rows in trained
    ]
    for column_values in seen:
        column_values["modality"] = [name for name in column_values["modality"] if name != "SEG"]
    endings = [_endings(channel.cache, rows) for channel, rows in trained]
    needed = [{"modality"} for _ in trained]
    for one, other in combinations(range(len(trained)), 2):
        if endings[one] and endings[other] and endings[one].isdisjoint(endings[other]):
            continue
        distinguishing = next(
            (name for name in _DISTINGUISHING_COLUMNS if not set(seen[one][name]) & set(seen[other][name])), None
        )
        is_told = distinguishing or (given[one] and given[other])
        if not is_told and not _is_one_series(*trained[one], *trained[other]):
            raise SettingError(
                f"Series {one} and {other} of the input couldn't be told apart among new images: not by a modality, an "
                "echo, a description or the end of a file's name. Choose each with its rows=, or give tests, as in "
                "where=['SeriesDescription=*T1*', 'SeriesDescription=*T2*'] or where=['Path=*t1/*', 'Path=*t2/*']."
            )
        for number in (one, other):
            needed[number] |= {distinguishing} if distinguishing and not given[number] else set()
    inputs = []
    for number, (channel, rows) in enumerate(trained):
        test = given[number] or (f"{PATH}={','.join(sorted(endings[number]))}" if endings[number] else None)
        population = _population({name: seen[number][name] for name in sorted(needed[number])}, test)
        if number == 0:
            population = population.with_anatomy_of(channel.cache, rows).with_kinds_of(
                channel.cache, rows, by_plane=False
            )
        if not test:
            others = [its_rows for other, its_rows in trained if other.cache.path == channel.cache.path]
            population = population.with_series_of(channel.cache, rows, np.concatenate(others))
        formats = tuple(name for name in FORMATS if name in seen[number]["encoding"])
        transform = channel.transform.as_trained_on(channel.cache)
        inputs.append(Input(channel.cache.recipe, transform, population, channel.on, formats))
    return inputs


def allowing(series: list[Input], allow: Where) -> list[Input]:
    """Some inputs with other tests of some attributes. A test is for the first input, unless it begins like "1:"."""
    by_input: dict[int, list[Any]] = {number: [] for number in range(len(series))}
    for test in [allow] if isinstance(allow, str) else parse_conditions(allow) if isinstance(allow, Mapping) else allow:
        numbered = re.fullmatch(r"(\d{1,2}):(.*)", test) if isinstance(test, str) else None
        number = int(numbered[1]) if numbered else 0
        if number not in by_input:
            raise SettingError(f"The model has the series 0 to {len(series) - 1}, so it can't allow {test!r}.")
        by_input[number].append(numbered[2] if numbered else test)
    return [replace(one, population=one.population.replacing(by_input[number])) for number, one in enumerate(series)]


def check_one_series_each(cache: Cache, rows: Rows) -> None:
    """Raise if some rows have several files of one case, such as its T1 and its T2, which can't all be one input."""
    seen: dict[tuple[str, str], str] = {}
    for path in sorted(_volume_paths(cache, rows)):
        if (other := seen.setdefault((case_folder(path), case_of(path)), path)) != path:
            raise SettingError(printable(f"Both {other} and {path} would be the first series. Choose it with rows=."))


def _is_one_series(one: Channel, rows: Rows, other: Channel, other_rows: Rows) -> bool:
    """Whether two channels are the same images under two recipes."""
    return one.cache.recipe != other.cache.recipe and _series(one.cache, rows) == _series(other.cache, other_rows)


def _series(cache: Cache, rows: Rows) -> set[str]:
    """The UIDs of some rows' series; or without one, the whole path of a row's file."""
    columns = cache.columns("series_uid", "source", "path").take(rows).to_pydict().values()
    return {uid or posixpath.join(cache.sources[source], path) for uid, source, path in zip(*columns, strict=True)}


def _volume_paths(cache: Cache, rows: Rows) -> set[str]:
    """The whole paths of some rows' files, if those are all NIfTI, NRRD or MetaImage; or else none."""
    if not set(cache.columns("encoding")[0].take(rows).unique().to_pylist()) <= set(VOLUMES):
        return set()
    files = zip(*cache.columns("source", "path").take(rows).to_pydict().values(), strict=True)
    return {posixpath.join(cache.sources[source], path) for source, path in set(files)}


def _endings(cache: Cache, rows: Rows) -> set[str]:
    """Patterns for the paths of volume files whose names all end in their channel, such as `_0001` or `_flair`."""
    patterns = set()
    for path in _volume_paths(cache, rows):
        ending = ending_of(path).lower()
        if not ending:
            return set()
        suffix = path.removeprefix(without_suffix(path)).lower().removesuffix(".gz")
        name = f"{ending}{suffix}*"
        patterns |= {name, f"*/{name}"} if ending[0].isalnum() else {f"*{name}"}
    return patterns
