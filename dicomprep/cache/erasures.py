"""How a cache knows erased patients and images again, without holding what names them.

It keeps *tokens*, which are salted hashes. Workers check files against them, so this module loads no table library.
"""

import hashlib
import re
from itertools import product
from typing import NamedTuple

import xxhash

from dicomprep.cache.records import Record

SHORTEST_NAME = 5  # an ID of fewer characters is in many paths by chance
_LONGEST_ID = 64  # by PS3.5 6.2
_ANY_ISSUER = None
_NO_ISSUER = ""


class Patient(NamedTuple):
    """Whom a header names."""

    id: str
    issuer: str | None = None


class Erasures(NamedTuple):
    """Some tokens of one cache."""

    salt: str = ""
    tokens: frozenset[int] = frozenset()

    def has_patient(self, patient: Patient) -> bool:
        """Whether a patient was erased."""
        return bool(self.matching(patient))

    def matching(self, patient: Patient) -> frozenset[int]:
        """The tokens that keep a patient out. A file that names no issuer is of any erased patient with its ID."""
        issuers = _ANY_ISSUER, patient.issuer or _NO_ISSUER
        return self.tokens & {self._token("patient", patient.id, issuer) for issuer in issuers}

    def is_named_in(self, path: str) -> bool:
        """Whether the ID of an erased patient stands in a path, as whole words."""
        return any(self.has_patient(Patient(name)) for name in names_in(path))

    def has_image(self, record: Record) -> bool:
        """Whether an index record is of an erased image."""
        study = [] if record.get("patient_id") else [self.of_study(record.get("study_uid"))]
        return not self.tokens.isdisjoint([*self.of_image(record), self._of_file(record), *study])

    def of_study(self, uid: str | None) -> int:
        """The token that keeps those images of an erased patient's study out which have no Patient ID."""
        return self._token("study", uid)

    def of_acquaintance(self, patient_id: str) -> int:
        """The token of a patient of whom single images were erased. By it, `erase` still knows them."""
        return self._token("known", patient_id)

    def of_patient(self, patient: Patient) -> list[int]:
        """The tokens to store for a patient. The first stands for the patient in the table of erasures."""
        issuers = [patient.issuer, _NO_ISSUER] if patient.issuer else [_ANY_ISSUER]
        return [self._token("patient", patient.id, issuer) for issuer in issuers]

    def of_image(self, record: Record) -> list[int]:
        """The tokens that keep an image out: under any recipe by its UID, and under any name by its pixels."""
        flags = record["flags"]
        has_uid = record.get("sop_uid") and "uid-conflict" not in flags
        name = record.get("patient_id"), record.get("sop_uid"), record["frame"]
        planes = () if "blank" in flags else {record["checksum"], record.get("first_checksum")} - {None}
        by_name = self._token("image", *name) if has_uid else self._of_file(record)
        return [by_name, *(self._token("plane", plane) for plane in planes)]

    def _of_file(self, record: Record) -> int:
        return self._token("file", record["path"], record["frame"], record["checksum"])

    def _token(self, *facts: object) -> int:
        """Stored tokens depend on this, so it never changes."""
        return int.from_bytes(hashlib.blake2b(ascii(facts).encode(), digest_size=8, key=self.salt.encode()).digest())


def patient_hash(patient_id: str) -> int:
    """What the record of a file without rows keeps of its Patient ID, so that `erase` can find it."""
    return xxhash.xxh3_64_intdigest(ascii(patient_id).encode())


def names_in(path: str) -> set[str]:
    """Each run of whole words in the names of a path that is long enough to be taken for a Patient ID."""
    found: set[str] = set()
    for name in path.split("/"):
        words = [word.span() for word in re.finditer(r"[^\W_]+", name)]
        spans = ((start, end) for (start, _), (_, end) in product(words, words))
        found.update(name[start:end] for start, end in spans if SHORTEST_NAME <= end - start <= _LONGEST_ID)
    return found
