"""Checking that a cache's rows still show the same images, and telling its patients apart.

Labels, masks, boxes, replay buffers and agents all refer to rows. Each keeps a `RowIdentities`, and so can refuse a
cache whose rows show other images.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.erasures import Patient
from dicomprep.cache.parquet import integers
from dicomprep.cache.reader import Cache
from dicomprep.cache.shards import checksum
from dicomprep.recipe import Recipe, differences
from dicomprep.space import geometry

Hashes = NDArray[np.uint64]
_RENUMBERED = " (a copy with a key has numbers of its own, and takes annotations along with include=)"


class RowIdentities(NamedTuple):
    """Fingerprints of the images in some rows of a cache, to check later that a cache still shows the same ones.

    Attributes:
        recipe: The cache's, or None if it is not known.
        rows: The rows.
        identities: What `Cache.identities` said of them.
        frames: For annotations, which hold under another recipe too: a hash of each row's path, frame and UID.
        revisions: For annotations that are drawn on the planes: how often each plane had changed. The hash in `frames`
            then also covers where the frame lies in its plane.
    """

    recipe: Recipe | None
    rows: NDArray[np.integer]
    identities: Hashes
    frames: Hashes | None = None
    revisions: NDArray[np.integer] | None = None

    @classmethod
    def of_planes(cls, cache: Cache, rows: NDArray[np.integer]) -> "RowIdentities":
        """Identify rows by their exact pixels, for data that depends on those, such as the views in a replay buffer."""
        return cls(cache.recipe, rows, cache.identities(rows))

    @classmethod
    def of_frames(cls, cache: Cache, rows: NDArray[np.integer], drawn: bool) -> "RowIdentities":
        """Identify rows by their source frames, for labels; or with `drawn`, for masks and boxes."""
        revisions = _revisions(cache, rows) if drawn else None
        return cls(cache.recipe, rows, cache.identities(rows), _frame_hashes(cache, rows, drawn), revisions)

    def mismatch(self, cache: Cache) -> str | None:
        """A clause that says why a cache doesn't show these images in these rows, or None if it does."""
        rows = self.rows
        renumbered = _RENUMBERED if cache.release else ""
        if self.frames is None and self.recipe and cache.recipe != self.recipe:
            return f"its recipe differs ({differences(cache.recipe, self.recipe)})"
        if rows.size and rows.max() >= len(cache):
            return f"it has no row {rows.max()}{renumbered}"
        wrong = self._differ(cache, np.ones(len(rows), bool))
        is_absent = cache.is_absent(rows)
        if rows.size and is_absent.all() and (wrong.any() or self.frames is not None):
            return f"it lacks all of their rows, such as row {rows[0]}"
        wrong &= ~is_absent  # the other rows tell whether it is the same cache
        if not wrong.any():
            return None
        shown = "another image" if self.revisions is None else "another image, or has another size or crop"
        return f"its row {rows[wrong][0]} holds {shown}{renumbered}"

    def are_shown_by(self, cache: Cache) -> NDArray[np.bool_]:
        """For each row, whether a cache has it, with the same image."""
        is_there = self.rows < len(cache)
        is_there[is_there] = ~cache.is_absent(self.rows[is_there])
        is_there[is_there] = ~self._differ(cache, is_there)
        return is_there

    def _differ(self, cache: Cache, among: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """For some of the rows, whether the cache has another image there."""
        rows = self.rows[among]
        wrong = cache.identities(rows) != self.identities[among]
        if self.revisions is not None:
            wrong |= _revisions(cache, rows) != self.revisions[among]
        if self.frames is not None and (to_recheck := wrong & ~cache.is_absent(rows)).any():
            is_same = (
                _frame_hashes(cache, rows[to_recheck], self.revisions is not None) == self.frames[among][to_recheck]
            )
            if cache.recipe == self.recipe:  # then other pixels under the same name are no match without a UID
                is_same &= np.array(cache.columns("sop_uid")[0].take(rows[to_recheck]).is_valid().to_pylist())
            wrong[to_recheck] = ~is_same
        return wrong


def _revisions(cache: Cache, rows: NDArray[np.integer]) -> NDArray[np.integer]:
    return integers(cache.columns("revision")[0])[rows]


def _frame_hashes(cache: Cache, rows: NDArray[np.integer], drawn: bool) -> Hashes:
    """Hash each row's path, frame and UID, and with `drawn` its geometry.

    Masks files store these hashes, so the formula must never change.
    """
    names = [column.to_pylist() for column in cache.columns("path", "frame", "sop_uid").take(rows).columns]
    traits = zip(*names, strict=True)
    if drawn:
        records = cache.columns(*geometry.COLUMNS).take(rows).to_pylist()
        places = [geometry.geometry_of(record).columns() for record in records]
        traits = zip(*names, places, [cache.recipe.shape] * len(rows), strict=True)
    return np.array([checksum(ascii(row_traits).encode()) for row_traits in traits], np.uint64)


def patients(cache: Cache) -> list[Patient | None]:
    """The patient of each row. The issuer is set only where several issuers share the ID.

    It is None where the file has no ID, or doesn't say which of those issuers gave it.
    """
    pairs = list(zip(*(column.to_pylist() for column in cache.columns("patient_id", "issuer").columns), strict=True))
    distinct = set(pairs)
    issuers = Counter(patient_id for patient_id, issuer in distinct if issuer)
    found: dict[tuple[str, str], Patient] = {}
    for patient_id, issuer in distinct:
        if patient_id and issuers[patient_id] < 2:
            found[patient_id, issuer] = Patient(patient_id)
        elif patient_id and issuer:
            found[patient_id, issuer] = Patient(patient_id, issuer)
    return list(map(found.get, pairs))


def identity_text(identity: int) -> str:
    """Format an identity for a table. The prefix keeps a spreadsheet from taking it for a number."""
    return f"image-{identity:016x}"
