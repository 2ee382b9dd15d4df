"""Planning a release, which is a pseudonymised copy with renumbered rows, and mapping its rows back to the originals.

Each of its rows has an *origin*: a hash of the original row's number and identity, made with the key. By the origins a
later copy finds the rows that are there already, and the key's holder finds the true rows.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dicomprep.arrays import Booleans, Rows
from dicomprep.cache import parquet
from dicomprep.cache.copying import CopyTarget, Draft, draft_release
from dicomprep.cache.incomplete import with_losses_flagged
from dicomprep.cache.manifest import Release
from dicomprep.cache.reader import Cache
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.glossary import ERASED, LEFT_OUT
from dicomprep.privacy.keys import Key
from dicomprep.privacy.patient_data import with_named_patients
from dicomprep.privacy.pseudonyms import pseudonymise
from dicomprep.text import count

NO_ROW = -1  #: in place of a row that a copy, or its original, doesn't have
#: What the rows of one series share. Without a series UID, the frames of one file count as a series.
_SERIES = ["patient_id", "study_uid", "study_date", "series_uid", "source", "path"]


class Planned(NamedTuple):
    """A copy that is ready to be written."""

    draft: Draft
    numbers: Rows  #: for each row of the source, its row in the copy, or `NO_ROW`


def plan_release(
    source: Cache, chosen: Booleans, key: Key, keep: Collection[str], left_out: Counter[str], target: CopyTarget
) -> Planned:
    """Plan a release of the chosen rows. Rows already in the target keep their numbers, and new ones follow them.

    Args:
        source: The cache with the true IDs.
        chosen: For each of its rows, whether it is to be copied.
        key: The release's.
        keep: The columns that pass as they are.
        left_out: The counts of the rows that were taken out of `chosen`, for the release to state.
        target: Its place. What was erased from the release there is not brought back.
    """
    before = target.before
    index = with_losses_flagged(with_named_patients(source), source)
    earlier = np.empty(0, np.int64)
    is_erased = source.flagged_erased.copy()
    if before is not None:
        earlier = _earlier_rows(source, key, before)
        is_erased[earlier[before.flagged_erased]] = True
        is_erased |= _of_erased_patients(index, key, before)
        _check_none_is_dropped(before, source.has_pixels(earlier) & ~is_erased[earlier] & ~chosen[earlier])
    chosen = chosen & ~is_erased
    added = np.setdiff1d(np.flatnonzero(chosen), earlier, assume_unique=True)
    origins, ranks = key.origins(added, source.lineage[added])
    order = _order(index.select(_SERIES).take(added), ranks)
    originals = np.concatenate([earlier, added[order]])
    origins = origins[order] if before is None else np.concatenate([before.lineage, origins[order]])
    is_shown = chosen[originals]

    index = _renumbered(index.take(originals), before)
    index = parquet.without_rows(index, is_erased[originals], ERASED, origins)
    index = parquet.without_rows(index, ~is_shown & ~is_erased[originals], LEFT_OUT, origins)
    files = _files_of(source, originals, is_shown)
    index, files, withheld = pseudonymise(index, files, key, keep)
    numbers = np.full(len(source), NO_ROW)
    numbers[originals[is_shown]] = np.flatnonzero(is_shown)
    release = Release(key.check(), dict(left_out))
    return Planned(draft_release(source, originals, index, files, origins, release, withheld, target), numbers)


def original_rows(source: Cache, key: Key, copy: Cache) -> Rows:
    """For each row of a pseudonymised copy, its row in the cache that it was copied from; or `NO_ROW`."""
    if copy.release is None:  # one of version 2 has its source's numbers
        rows = np.arange(len(copy))
        shared = rows[: len(source)]
        return np.where(np.isin(rows, shared[source.lineage[shared] == copy.lineage[shared]]), rows, NO_ROW)
    origins = key.origins(np.arange(len(source)), source.lineage)[0]
    return parquet.integers(pa.chunked_array([pc.index_in(copy.lineage, pa.array(origins))]), NO_ROW).astype(np.int64)


def _earlier_rows(source: Cache, key: Key, before: Cache) -> Rows:
    """The source row of each row in an earlier release. Raises unless the target holds one that may be updated."""
    check_key(key, before.release, before.path)
    if not before.is_pseudonymised:
        problem = "is not empty: it holds a cache that is not pseudonymised, unlike this copy. Name a new place."
    elif before.release is None:
        problem = (
            "holds a copy of dicomprep 0.2.0, whose row numbers tell too much. Delete it, with any old versions that a "
            "bucket keeps of it, and copy again."
        )
    elif before.recipe != source.recipe or ((earlier := original_rows(source, key, before)) == NO_ROW).any():
        problem = (
            f"holds a copy of another cache, or of {source.path} before it was overwritten. Name a new place. To take "
            "a patient out of that copy, erase them in it with its key; or if it is packed, delete it."
        )
    else:
        return earlier
    raise SettingError(f"{before.path} {problem}")


def check_key(key: Key, release: Release | None, copy: PathLike) -> None:
    """Raise if a release was made with another key. Other caches store no key fingerprint, and always pass."""
    if release and release.key_check != key.check():
        raise SettingError(f"{copy} was made with another key. Name the key file of that copy.")


def _of_erased_patients(index: pa.Table, key: Key, release: Cache) -> Booleans:
    """Which rows of the source are of patients who were erased from a release itself, or kept out of it."""
    erasures = release.erasure_tokens()
    if not erasures.tokens:
        return np.zeros(len(index), bool)
    # Where the release has kept the true IDs, it remembers those.
    return parquet.rows_of_patients(
        index, lambda patient: any(map(erasures.has_patient, (key.patient(patient), patient)))
    )


def _check_none_is_dropped(before: Cache, is_passed_over: Booleans) -> None:
    if (dropped := np.flatnonzero(is_passed_over & before.has_pixels())).size:
        raise SettingError(
            f"{before.path} has {count(len(dropped), 'row')} that this copy leaves out, such as its row {dropped[0]}. "
            "Choose and allow all that the earlier copy had, or erase those rows, or name a new place."
        )


def _order(index: pa.Table, ranks: NDArray[np.uint64]) -> Rows:
    """The order of a release's rows: by patient and then by series, each sorted by the keyed rank of its first row.

    The rows of a series stay in their order, which tells its stacks apart where the headers don't.
    """
    has_series = index["series_uid"].is_valid()
    file = [pc.if_else(has_series, None, index[name]) for name in ("source", "path")]
    series = _first_of_group(*index.drop_columns(["source", "path"]).columns, *file)
    patient = np.where(parquet.booleans(index["patient_id"].is_valid()), _first_of_group(index["patient_id"]), series)
    return np.lexsort((ranks[series], ranks[patient]))


def _first_of_group(*columns: pa.ChunkedArray) -> Rows:
    """Group records by some columns, and return for each record the position of the first record in its group."""
    groups = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        codes = parquet.integers(pc.index_in(column, column.unique()))
        _, firsts, places = np.unique(groups * len(groups) + codes, return_index=True, return_inverse=True)
        groups = firsts[places]
    return groups


def _renumbered(index: pa.Table, before: Cache | None) -> pa.Table:
    """An index whose rows are numbered from 0, and whose revisions count from when they were first released."""
    checksums = parquet.integers(index["checksum"]).astype(np.uint64)
    first = checksums.copy()
    revisions = np.zeros(len(index), np.int32)
    if before is not None:
        rows = np.flatnonzero(~before.is_absent())
        earlier_checksums, earlier_revisions = map(parquet.integers, before.columns("checksum", "revision").columns)
        first[rows] = before.identities(rows)
        revisions[rows] = earlier_revisions[rows] + (earlier_checksums[rows] != checksums[rows])
    first_checksums = pa.array(first, mask=first == checksums)
    return parquet.with_columns(index, row=np.arange(len(index)), revision=revisions, first_checksum=first_checksums)


def _files_of(source: Cache, originals: Rows, is_shown: Booleans) -> pa.Table:
    """The file table of a release: the files of its rows, in row order, each listing only the released rows."""
    files = source.files.select(["source", "path", "rows", "rules", "settings"])
    rows = np.flatnonzero(is_shown)
    places = parquet.file_of_each_row(files, len(source))[originals[rows]]
    _, firsts, same = np.unique(places, return_index=True, return_inverse=True)
    order = np.argsort(firsts[same], kind="stable")
    starts = np.flatnonzero(np.diff(places[order], prepend=-1))
    listed = pa.ListArray.from_arrays(np.append(starts, len(rows)), rows[order])
    return parquet.with_columns(files.take(places[order][starts]), rows=listed)
