"""The key of a pseudonymised copy: its file, and the pseudonyms and date shifts that follow from it."""

import base64
import hashlib
import os
import re
import secrets
import tempfile
import warnings
from pathlib import Path

from dicomprep.cache.erasures import Patient
from dicomprep.disk import PathLike, output_path, sync
from dicomprep.errors import DicomprepError, cause
from dicomprep.text import read_text

_PREFIX = "dicomprep-key-1:"
_OWNER_ONLY = 0o600
_SHIFTS = range(365, 3653)  # days into the past
_DAY = 86400


class Key:
    """A secret of 32 bytes. Stored copies depend on all that is derived from it, so none of that ever changes."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    @classmethod
    def read(cls, path: PathLike) -> "Key":
        """The key in a file. If others could read that, they no longer can."""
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
    def read_or_make(cls, path: PathLike) -> "Key":
        """The key in a file, which is made if it is missing. It appears whole, and never replaces another."""
        path = output_path(path)
        try:
            if not path.exists():
                with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".tmp-") as file:  # for its owner alone
                    file.write(f"{_PREFIX}{secrets.token_hex(32)}\n")
                    file.flush()
                    os.fsync(file.fileno())
                    os.link(file.name, path)
                sync(path.parent)
        except FileExistsError:
            pass  # another copy was first
        except OSError as error:
            raise DicomprepError(f"Can't write the key {path}: {cause(error)}.") from error
        return cls.read(path)

    def name(self, value: str) -> str:
        """The pseudonym of an ID or a term, such as PN4JX7QWZ2K5TBVRD."""
        return "P" + base64.b32encode(self._hash(b"name", value)[:10]).decode()

    def uid(self, value: str) -> str:
        """The pseudonym of a UID, which is a valid UID of the form of PS3.5 B.2."""
        return f"2.25.{int.from_bytes(self._hash(b'uid', value))}"

    def patient(self, patient: Patient) -> Patient:
        return Patient(self.name(patient.id), patient.issuer and self.name(patient.issuer))

    def days(self, patient_id: str | None) -> int:
        """How far a patient's dates go back. Images without an ID share one shift, since they may be of one patient."""
        return _SHIFTS[int.from_bytes(self._hash(b"days", patient_id or "")) % len(_SHIFTS)]

    def seconds(self, patient_id: str | None) -> int:
        """What is added to a patient's times of day."""
        return int.from_bytes(self._hash(b"seconds", patient_id or "")) % _DAY

    def _hash(self, purpose: bytes, value: str) -> bytes:
        return hashlib.blake2b(value.encode(), digest_size=16, key=self._secret, person=purpose).digest()
