"""A row's identity: a number that says which image the row shows.

It is the checksum of the first plane that the row held of its image. So it is made of pixels alone, and reveals nothing
else about the patient. It stays when a cache is moved, appended to or copied, when headers are pseudonymised, and when
the image's file is revised or read again. Equal planes, such as blank ones, have equal identities.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.reader import Cache
from dicomprep.recipe import Recipe, differences


def identities(cache: Cache, rows: NDArray[np.integer]) -> NDArray[np.uint64]:
    """The identity of each of some rows of a cache. A stale row keeps the one that it had."""
    return cache.snapshot.identities[rows]


class RowIdentities(NamedTuple):
    """Some rows with the images that they showed. Whatever refers to rows stores this, to know its cache again."""

    recipe: Recipe
    rows: NDArray[np.integer]
    identities: NDArray[np.uint64]

    @classmethod
    def of(cls, cache: Cache, rows: NDArray[np.integer]) -> "RowIdentities":
        return cls(cache.recipe, rows, identities(cache, rows))

    def mismatch(self, cache: Cache) -> str | None:
        """A clause that says why a cache doesn't show these images in these rows, or None if it does."""
        if cache.recipe != self.recipe:
            return f"its recipe differs ({differences(cache.recipe, self.recipe)})"
        if self.rows.size and self.rows.max() >= len(cache):
            return f"it has no row {self.rows.max()}"
        wrong = self.rows[identities(cache, self.rows) != self.identities]
        return f"its row {wrong[0]} holds another image" if wrong.size else None


def patients(cache: Cache) -> list[str | None]:
    """For each row, a name of its patient: the Patient ID, or as in HL7 "ID^^^issuer" where issuers share an ID.

    It is None where the file has no ID, or doesn't say which of those issuers gave it.
    """
    pairs = list(zip(*(column.to_pylist() for column in cache.columns("patient_id", "issuer").columns), strict=True))
    issuers = Counter(patient_id for patient_id, issuer in set(pairs) if issuer)
    return [
        patient_id if not patient_id or issuers[patient_id] < 2 else issuer and f"{patient_id}^^^{issuer}"
        for patient_id, issuer in pairs
    ]
