"""What keeps a sample from being predicted on, such as a file of its series that has failed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dicomprep.arrays import Int64s, Rows
from dicomprep.batches.groups import Groups
from dicomprep.batches.samplers import Slices
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.incomplete import SILENT, Loss, losses_of
from dicomprep.cache.levels import LEVELS, group_numbers
from dicomprep.cache.parquet import booleans
from dicomprep.cache.reader import Cache
from dicomprep.glossary import ERASED
from dicomprep.models.inputs import Inputs, path_of, paths_of, without_images
from dicomprep.models.left_out import NOT_FINITE, LeftOut, Omission
from dicomprep.models.population import Population


class Obstacle(NamedTuple):
    """Why a row, and with it its sample, gets no prediction."""

    reason: str
    detail: str = ""
    is_failure: bool = True


#: By row.
Obstacles = dict[int, Obstacle]

NO_VOLUME = Obstacle("no whole volume", "slices are missing from it, or it is no volume", is_failure=False)
NOT_A_NUMBER = Obstacle(NOT_FINITE, "the network gives NaN or infinity for it")
ERASURE = Obstacle(ERASED, is_failure=False)
_MIXED_WINDOWS = Obstacle(
    "with slices that were windowed differently",
    "its slices were windowed differently, so it has no z-scores. To take such series, train the model on a cache of "
    "the recipe 'mr', or of window='minmax' and scope='series'",
)
_UNALIGNED = Obstacle("with slices that don't line up", "its slices were each trimmed or flipped by themselves")


class Units(NamedTuple):
    """A division of some rows into what is scored or pooled together."""

    noun: str  #: such as "study"
    numbers: Int64s  #: for each row of the cache, its unit or -1
    columns: tuple[str, ...]  #: of the index, that a unit's rows share

    @classmethod
    def of_stacks(cls, cache: Cache) -> "Units":
        return cls("stack", cache.stack_index.number, LEVELS["series"])

    @classmethod
    def of_groups(cls, cache: Cache, rows: Rows, columns: Sequence[str], by_modality: bool = False) -> "Units":
        """Rows by their values in some columns. They are called a series or a study if they are no more than that."""
        shared = shared_columns(columns)
        numbers = np.full(len(cache), -1)
        numbers[rows] = group_numbers(cache, rows, columns, by_modality)
        return cls(next((level for level in LEVELS if shared == LEVELS[level]), "group"), numbers, shared)


def shared_columns(columns: Sequence[str]) -> tuple[str, ...]:
    """Some index columns, after those that name the patient, the study or the series which they lie within."""
    level = next((level for level, shared in reversed(LEVELS.items()) if shared[-1] in columns), "patient")
    return tuple(dict.fromkeys((*LEVELS[level], *columns)))


def usable_rows(
    opened: Inputs, transform: BatchTransform, sample: Slices | Groups | None, pool: str | None, left_out: LeftOut
) -> tuple[Rows, list[Units]]:
    """The rows of the samples that can be scored, and their units: first any of the sample, then any of the pool."""
    cache = opened.cache
    rows = opened.rows
    levels = []
    if isinstance(sample, Groups):
        rows = _with_slots(cache, rows, sample, left_out)
        levels.append((Units.of_groups(cache, rows, sample.columns), sample.columns))
    elif sample:
        levels.append((Units.of_stacks(cache), ()))
    if pool:
        levels.append((Units.of_groups(cache, rows, LEVELS[pool][-1:], by_modality=True), LEVELS[pool][-1:]))
    for units, columns in levels:
        lacks = f"without a {' or a '.join(columns)}"
        rows = without_images(cache, rows, [lacks if number < 0 else None for number in units.numbers[rows]], left_out)
    obstacles = of_stacks(cache, rows, transform, is_one_sample=isinstance(sample, Slices))
    for units, _ in levels:
        obstacles |= of_failed_files(cache, rows, units, opened.wanted)
    divisions = [units for units, _ in levels]
    return without_obstacles(cache, rows, obstacles, divisions, left_out), divisions


def _with_slots(cache: Cache, rows: Rows, sample: Groups, left_out: LeftOut) -> Rows:
    """Some rows without those that fit no slot."""
    reasons = np.full(len(rows), None)
    (misfits,) = np.nonzero(sample.slot_of(cache, rows) < 0)
    for place, record in zip(
        misfits, cache.columns(*sample.slots or ["row"]).take(rows[misfits]).to_pylist(), strict=True
    ):
        reasons[place] = f"no slot for {' and '.join(f'{column} {value}' for column, value in record.items())}"
    return without_images(cache, rows, reasons.tolist(), left_out)


def without_obstacles(cache: Cache, rows: Rows, obstacles: Obstacles, levels: list[Units], left_out: LeftOut) -> Rows:
    """Some rows without those that have an obstacle, and without the others of their units. Each is noted once."""
    if not obstacles:
        return rows
    named = obstacles
    for units in levels:
        of_units = {units.numbers.item(row): obstacle for row, obstacle in obstacles.items()}
        blocked = rows[np.isin(units.numbers[rows], list(of_units))]
        obstacles = {row: of_units[units.numbers.item(row)] for row in blocked.tolist()}
        firsts = blocked[np.unique(units.numbers[blocked], return_index=True)[1]]
        named = {row: obstacles[row] for row in firsts.tolist()}
    noun = levels[-1].noun if levels else "image"
    left_out.omissions += omissions_of(cache, named, noun)
    return np.setdiff1d(rows, list(obstacles))


def omissions_of(cache: Cache, obstacles: Obstacles, noun: str) -> list[Omission]:
    """The omission of each of some rows' units, which is named by that row's file."""
    paths = paths_of(cache, np.array(list(obstacles), np.int64))
    omissions = []
    for (row, obstacle), path in zip(obstacles.items(), paths, strict=True):
        name = f"row {row}" if obstacle is ERASURE else path
        name = name if noun == "image" else f"the {noun} of {name}"
        omissions.append(Omission(name, obstacle.reason, obstacle.detail, noun, is_failure=obstacle.is_failure))
    return omissions


def of_stacks(cache: Cache, rows: Rows, transform: BatchTransform, is_one_sample: bool) -> Obstacles:
    """The obstacles that lie in some rows' stacks. `is_one_sample` says that a stack's slices are shown together."""
    blocked = []
    if transform.zscore and not transform.count_padding:
        blocked.append((~cache.stack_index.has_one_scale[rows], _MIXED_WINDOWS))
    if is_one_sample or any(transform.slices or ()):
        blocked.append((cache.stack_index.are_unaligned(rows), _UNALIGNED))
    if is_one_sample:
        blocked.append((cache.stack_index.have_holes(rows), NO_VOLUME))
    if is_one_sample or transform.slices:
        blocked.append((cache.is_erased(rows, stacks=True), ERASURE))
    return {row: obstacle for is_blocked, obstacle in blocked for row in rows[is_blocked].tolist()}


def of_failed_files(cache: Cache, rows: Rows, units: Units, wanted: Population) -> Obstacles:
    """The obstacles of the rows whose units may lack a file, since it has failed."""
    if units.noun == "stack":  # an image without a position is a stack by itself, or a frame of one file
        rows = rows[booleans(cache.columns("position")[0].is_valid())[rows]]
    return {
        row: _incomplete(cache, loss) for row, loss in losses_of(cache, rows, units.columns, wanted.may_include).items()
    }


def _incomplete(cache: Cache, loss: Loss) -> Obstacle:
    if loss.file is None:
        return Obstacle("incomplete", "it is incomplete, since one of its files had failed when this copy was made")
    failure = f"{path_of(cache, loss.file)} can't be read ({loss.file['detail'].splitlines()[0]})"
    if loss.is_certain:
        return Obstacle("incomplete", f"it is incomplete, since {failure}")
    mend = f". If that is no image, pass over it with --where 'Path!={loss.file['path']}'"
    return Obstacle("incomplete", f"it may be incomplete, since {failure}{mend * (loss.file['reason'] in SILENT)}")
