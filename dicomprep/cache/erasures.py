"""How a cache recognises erased patients and images without storing their IDs.

It keeps *tokens*, which are salted hashes. Workers check files against them, so this module loads no table library.
"""

import hashlib
import re
import unicodedata
from collections.abc import Container
from typing import NamedTuple

import xxhash

from dicomprep.glossary import Record

SHORTEST_NAME = 5  # an ID of fewer characters is in many paths by chance
_LONGEST_ID = 64  # by PS3.5 6.2
#: The columns by whose values the file of a split is known to name owners.
SPLIT_COLUMNS = ("patient_id", "study_uid", "series_uid", "path")
ISSUED_BY = "^^^"  #: stands between an ID and its issuer
_ANY_ISSUER = None
_WORD = re.compile(r"[^\W_]+")
_NUMBER = re.compile(r"\d{1,3}([,.']\d{3})+|\d[\d -]*")
_NO_ISSUER = ""


class Patient(NamedTuple):
    """A Patient ID with its issuer. As text, it is written as in HL7: "ID", or "ID^^^issuer"."""

    id: str
    issuer: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Patient":
        """Parse "ID" or "ID^^^issuer"."""
        patient_id, _, issuer = text.partition(ISSUED_BY)
        return cls(patient_id.strip(), issuer.strip() or None)

    def __str__(self) -> str:
        return f"{self.id}{ISSUED_BY}{self.issuer}" if self.issuer else self.id


class Erasures(NamedTuple):
    """A cache's salt and erasure tokens, with the methods that compute tokens and check files against them."""

    salt: str = ""
    tokens: frozenset[int] = frozenset()

    def has_patient(self, patient: Patient) -> bool:
        """Whether a patient was erased, or has opted out."""
        return bool(self.matching(patient)) or self.of_any_spelling(patient.id) in self.tokens

    def matching(self, patient: Patient) -> frozenset[int]:
        """The stored tokens that keep a patient out. Without an issuer, any erased patient with the same ID matches."""
        issuers = _ANY_ISSUER, patient.issuer or _NO_ISSUER
        return self.tokens & {self._token("patient", patient.id, issuer) for issuer in issuers}

    def is_named_in(self, path: str) -> bool:
        """Whether the ID of an erased patient stands in a path, as whole words and in any case."""
        names = names_in(path, range(SHORTEST_NAME, _LONGEST_ID + 1))
        return any(self.of_name(name) in self.tokens or self.matching(Patient(name)) for name in names)

    def has_split_key(self, key: str) -> bool:
        """Whether a key in a split file refers to an erased patient or other erased group."""
        return self.of_split_key(key) in self.tokens

    def has_image(self, record: Record) -> bool:
        """Whether an index record is of an erased image."""
        study = [] if record.get("patient_id") else [self.of_study(record.get("study_uid"))]
        return not self.tokens.isdisjoint([*self.of_image(record), self._of_file(record), *study])

    def of_study(self, uid: str | None) -> int:
        """The token of an erased patient's study. It keeps out the study's images that have no Patient ID."""
        return self._token("study", uid)

    def of_acquaintance(self, patient_id: str) -> int:
        """The token of a patient some of whose images were erased. With it, `erase` still accepts their ID as known."""
        return self._token("known", patient_id)

    def of_patient(self, patient: Patient) -> list[int]:
        """The tokens to store for a patient. The first stands for the patient in the table of erasures."""
        issuers = [patient.issuer, _NO_ISSUER] if patient.issuer else [_ANY_ISSUER]
        tokens = [self._token("patient", patient.id, issuer) for issuer in issuers]
        return [*tokens, self.of_name(patient.id), self.of_split_key(split_key("patient_id", patient.id))]

    def of_name(self, patient_id: str) -> int:
        """The token that detects a Patient ID in a path, in upper or lower case."""
        return self._token("name", name_in_paths(patient_id))

    def of_any_spelling(self, patient_id: str) -> int:
        """The token that matches any spelling of an ID.

        It is for a listed ID that no file has confirmed, and which a spreadsheet may therefore have changed.
        """
        return self._token("spelling", plain_spelling(patient_id))

    def of_split_key(self, key: str) -> int:
        """The token that makes a split file drop a key."""
        return self._token("split", key)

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
        """Hash some values with the salt. Stored tokens depend on this formula, so it must never change."""
        return int.from_bytes(hashlib.blake2b(ascii(facts).encode(), digest_size=8, key=self.salt.encode()).digest())


def patient_hash(patient_id: str) -> int:
    """The hash of a Patient ID that is stored for a file without rows, so that `erase` can find its record."""
    return xxhash.xxh3_64_intdigest(ascii(patient_id).encode())


def split_key(by: str, name: object) -> str:
    """The key of a patient or another group in a split file. Stored splits depend on it, so it must never change."""
    return "owner-" + hashlib.blake2b(f"{by}={name}".encode(), digest_size=8).hexdigest()


def plain_spelling(patient_id: str) -> str:
    """Normalise an ID, so that typing and spreadsheets make no difference.

    This drops case, marks around the ID, and the leading zeros and separators of a number.
    """
    text = name_in_paths(unicodedata.normalize("NFKC", patient_id))
    return re.sub(r"\D", "", text).lstrip("0") if _NUMBER.fullmatch(text) else text


def name_in_paths(patient_id: str) -> str:
    """An ID as it is compared with what `names_in` finds: in lower case, from its first word to its last."""
    return re.sub(r"^[\W_]+|[\W_]+$", "", patient_id).lower()


def names_in(path: str, lengths: Container[int]) -> set[str]:
    """Each run of whole words in a path that has one of some lengths, and so could be a Patient ID."""
    words = [word.span() for word in _WORD.finditer(path)]
    names = set()
    for first, (start, _) in enumerate(words):
        for _, end in words[first:]:
            if end - start > _LONGEST_ID:
                break
            if end - start in lengths:
                names.add(path[start:end])
    return names
