"""The key of a pseudonymised copy: its file, and the pseudonyms and date shifts that follow from it."""

import base64
import hashlib
import os
import re
import secrets
import tempfile
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.erasures import Patient
from dicomprep.disk import PathLike, output_path, sync
from dicomprep.errors import DicomprepError, cause
from dicomprep.text import read_text

_PREFIX = "dicomprep-key-1:"
_OWNER_ONLY = 0o600
_SHIFTS = range(365, 3653)  # days into the past
_DAY = 86400


class Key:
    """The 32-byte secret from which pseudonyms and date shifts are derived.

    Stored copies depend on every derivation here, so none of them may ever change.
    """

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._started: dict[bytes, hashlib.blake2b] = {}  # by purpose; a copy of one is quicker than a new one

    @classmethod
    def read(cls, path: PathLike) -> "Key":
        """Read a key file. If other users could read the file, restrict it to its owner and warn."""
        path = Path(path).expanduser()
        found = re.fullmatch(f"(?:{_PREFIX})?([0-9a-f]{{64}})", read_text(path).strip(), re.IGNORECASE)
        if not found:
            raise DicomprepError(
                f"{path} is no key: it must hold 64 hexadecimal digits. Restore it, or for a new key name a new file."
            )
        if os.name == "posix" and path.stat().st_mode & 0o077:
            try:
                path.chmod(_OWNER_ONLY)
            except OSError as error:
                raise DicomprepError(
                    f"Others can read the key {path}, and `chmod 600` fails: {cause(error)}."
                ) from error
            warnings.warn(f"Others could read the key {path}. Now only its owner can.", stacklevel=3)
        return cls(bytes.fromhex(found[1]))

    @classmethod
    def new(cls) -> "Key":
        """A random key."""
        return cls(secrets.token_bytes(32))

    def write(self, path: PathLike) -> None:
        """Write a new key file, which only its owner can read. It appears whole, and never replaces another."""
        path = output_path(path)
        try:
            with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".tmp-") as file:
                file.write(f"{_PREFIX}{self._secret.hex()}\n")
                file.flush()
                os.fsync(file.fileno())
                os.link(file.name, path)
            sync(path.parent)
        except FileExistsError:
            raise DicomprepError(f"Another program has just made the key {path}. Copy again, with that.") from None
        except OSError as error:
            raise DicomprepError(f"Can't write the key {path}: {cause(error)}.") from error

    def name(self, value: str) -> str:
        """The pseudonym of an ID or a term, such as PN4JX7QWZ2K5TBVRD."""
        return "P" + base64.b32encode(self._hash(b"name", value)[:10]).decode()

    def uid(self, value: str) -> str:
        """The pseudonym of a UID, which is a valid UID of the form of PS3.5 B.2."""
        return f"2.25.{int.from_bytes(self._hash(b'uid', value))}"

    def patient(self, patient: Patient) -> Patient:
        return Patient(self.name(patient.id), patient.issuer and self.name(patient.issuer))

    def days(self, patient_id: str | None) -> int:
        """The number of days by which a patient's dates are shifted back.

        Images without an ID share one shift, since they may be of one patient.
        """
        return _SHIFTS[int.from_bytes(self._hash(b"days", patient_id or "")) % len(_SHIFTS)]

    def seconds(self, patient_id: str | None) -> int:
        """The number of seconds that are added to a patient's times of day."""
        return int.from_bytes(self._hash(b"seconds", patient_id or "")) % _DAY

    def check(self) -> str:
        """A fingerprint of the key, which a release stores to recognise it. It reveals nothing else."""
        return self._hash(b"check", "").hex()

    def origins(
        self, rows: NDArray[np.int64], identities: NDArray[np.uint64]
    ) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        """Two keyed hashes of each row: the origin that a release stores, and a secret rank that sorts its rows."""
        pairs = zip(rows.tolist(), identities.tolist(), strict=True)
        digests = b"".join(self._hash(b"origin", f"{row}:{identity}") for row, identity in pairs)
        origins, ranks = np.frombuffer(digests, "<u8").reshape(-1, 2).T
        return origins.copy(), ranks.copy()

    def _hash(self, purpose: bytes, value: str) -> bytes:
        if purpose not in self._started:
            self._started[purpose] = hashlib.blake2b(digest_size=16, key=self._secret, person=purpose)
        state = self._started[purpose].copy()
        state.update(value.encode())
        return state.digest()


def is_pseudonym(patient_id: str) -> bool:
    """Whether a Patient ID has the form that `Key.name` gives."""
    return re.fullmatch("P[A-Z2-7]{16}", patient_id) is not None
