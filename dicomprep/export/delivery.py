"""Where new DICOM files go: into a folder, or to a PACS by STOW-RS. What is there already is not sent again."""

import hashlib
import io
from collections import Counter
from contextlib import suppress

import pydicom

from dicomprep.disk import output_path, replacing
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.sources.base import Access
from dicomprep.sources.dicomweb.client import JsonDataset, Refused, text_of
from dicomprep.sources.dicomweb.pacs import Pacs
from dicomprep.text import count, printable
from dicomprep.urls import is_pacs

_FAILED, _STORED, _OTHER_FAILURES = "00081198", "00081199", "0008119A"
_WARNING, _FAILURE = "00081196", "00081197"
#: By PS3.18 I.2, each by the first of its hexadecimal digits.
_REASONS = {
    "C122": "it doesn't take this transfer syntax",
    "0122": "it doesn't take this SOP class",
    "0110": "it failed to process the file",
    "0111": "it has another file with this UID",
    "0124": "you may not store files there",
    "A7": "it is out of resources",
    "A9": "the file doesn't match its SOP class",
    "C": "it can't understand the file",
    "B000": "it has changed some attributes",
    "B006": "it has dropped some attributes",
    "B007": "the file doesn't match its SOP class",
}


def steady_uid(*facts: object) -> str:
    """A UID of the form of PS3.5 B.2 that follows from some facts. Sent files depend on it, so it never changes."""
    return f"2.25.{int.from_bytes(hashlib.blake2b(ascii(list(map(str, facts))).encode(), digest_size=16).digest())}"


class Delivery:
    """A folder or a PACS that the user has named. A PACS is reached at once, so that a mistake shows before any work.

    Attributes:
        counts: How many files were "stored", were "there already", or were "refused".
        remarks: A sentence for each refusal, and for each warning of the server.
    """

    def __init__(self, target: str, access: Access) -> None:
        self.counts: Counter[str] = Counter()
        self.remarks: list[str] = []
        self._pacs: Pacs | None = None
        self._held: dict[str, set[str]] = {}  # the paths on the PACS, by series
        if is_pacs(target):
            ((self.name, _),) = Pacs(access.admit(target), 0, access).resolve()
            self._pacs = Pacs(self.name, 0, access)
        else:
            self.name = str(output_path(target))
            if output_path(target).is_file():
                raise SettingError(f"{target} is a file. Name a folder, or the URL of a PACS.")

    def send(self, file: pydicom.Dataset) -> None:
        self.counts[self._to_pacs(self._pacs, file) if self._pacs else self._to_folder(file)] += 1

    def _to_folder(self, file: pydicom.Dataset) -> str:
        path = output_path(self.name) / f"{file.SOPInstanceUID}.dcm"
        if path.exists():
            return "there already"
        with replacing(path) as temporary:
            file.save_as(temporary)
        return "stored"

    def _to_pacs(self, pacs: Pacs, file: pydicom.Dataset) -> str:
        series = pacs.path_of(file.StudyInstanceUID, file.SeriesInstanceUID)
        if series not in self._held:
            self._held = {series: set()}
            with suppress(Refused):  # as some do for a series that they don't have
                self._held[series].update(pacs.instances(series))
        if f"{series}/{file.SOPInstanceUID}.dcm" in self._held[series]:
            return "there already"
        with io.BytesIO() as data:
            file.save_as(data)
            status, answer = pacs.server.store(data.getvalue())
        about = f"{file.Modality} {file.SOPInstanceUID} of study {file.StudyInstanceUID}"
        failures = [_reason(item, _FAILURE) for tag in (_FAILED, _OTHER_FAILURES) for item in _items(answer, tag)]
        is_stored = status == 200 or (status == 202 and bool(_items(answer, _STORED)))
        if failures or not is_stored:
            self.remarks.append(printable(f"The PACS refused {about}: {'; '.join(failures) or f'HTTP {status}'}."))
            return "refused"
        warned = [_reason(item, _WARNING) for item in _items(answer, _STORED) if text_of(item, _WARNING)]
        self.remarks += [printable(f"The PACS stored {about}, but {warning}.") for warning in warned]
        return "stored"

    def check(self) -> None:
        """Raise if any file was refused."""
        if refused := self.counts["refused"]:
            raise DicomprepError(
                self.remarks[0] if self.counts.total() == 1 else f"{self.name} refused {count(refused, 'file')}."
            )


def _items(answer: JsonDataset, tag: str) -> list[JsonDataset]:
    element = answer.get(tag)
    return [item for item in element.get("Value") or () if isinstance(item, dict)] if isinstance(element, dict) else []


def _reason(item: JsonDataset, tag: str) -> str:
    if not (number := text_of(item, tag)).isdecimal():
        return "it gives no reason"
    code = f"{int(number):04X}"
    return (
        next((meaning for start, meaning in _REASONS.items() if code.startswith(start)), "it gives a code of its own")
        + f" ({code})"
    )
