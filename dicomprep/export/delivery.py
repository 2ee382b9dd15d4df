"""Where new DICOM files go: into a folder, or to a PACS. What is there already is not sent again."""

import hashlib
from collections import Counter
from contextlib import suppress
from functools import partial
from http import HTTPStatus

import pydicom

from dicomprep.disk import output_path, replacing
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.sources.base import Access
from dicomprep.sources.pacs.catalogue import Catalogue
from dicomprep.sources.pacs.server import AlreadyStored, Interrupted, NotOffered, Refused, patiently
from dicomprep.sources.pacs.source import Pacs
from dicomprep.text import commonest, count, printable
from dicomprep.urls import is_http, is_pacs

THERE_ALREADY = "there already"


def steady_uid(*facts: object) -> str:
    """A UID of the form of PS3.5 B.2 that follows from some facts. Sent files depend on it, so it never changes."""
    return f"2.25.{int.from_bytes(hashlib.blake2b(ascii(list(map(str, facts))).encode(), digest_size=16).digest())}"


class Delivery:
    """A folder or a PACS that the user has named. A PACS is reached at once, so that a mistake shows before any work.

    Attributes:
        counts: How many files were "stored", were "there already", were "refused", or were "not sent".
        remarks: A sentence for each of the last two kinds, and for each warning of the server.
    """

    def __init__(self, target: str, access: Access) -> None:
        self.counts: Counter[str] = Counter()
        self.remarks: list[str] = []
        self._catalogue: Catalogue | None = None
        self._held: dict[tuple[str, str] | None, frozenset[str]] = {}
        self._is_down = False
        if is_pacs(target):
            pacs, _ = Pacs.at(target, access)
            self.name = pacs.root
            self._catalogue = pacs.catalogue
        elif is_http(target):
            raise SettingError("A target is a folder or a PACS. For DICOMweb, write dicomweb+ in front of its URL.")
        else:
            self.name = str(output_path(target))
            if output_path(target).is_file():
                raise SettingError(f"{target} is a file. Name a folder, or the URL of a PACS.")

    def __str__(self) -> str:
        return f"{self.name}: {commonest(self.counts)}"

    def held(self, study: str, modality: str) -> frozenset[str]:
        """The UIDs of a study's instances of one modality, as they were when first asked for; in a folder, of all."""
        key = (study, modality) if self._catalogue else None
        if key not in self._held and self._catalogue:
            self._held[key] = frozenset(_instances(self._catalogue, study, modality))
        elif key not in self._held:
            self._held[key] = frozenset(path.stem for path in output_path(self.name).glob("*.dcm"))
        return self._held[key]

    def held_if_known(self, study: str, modality: str) -> frozenset[str]:
        """Like `held`, but none where the target can't be searched. A file that is sent twice keeps its UID."""
        with suppress(DicomprepError):
            if not self._is_down:
                return self.held(study, modality)
        return self._held.setdefault((study, modality), frozenset())

    def send(self, file: pydicom.Dataset) -> str | None:
        """Deliver one file. What goes wrong with a PACS is counted and returned, and `check` raises for it."""
        if file.SOPInstanceUID in self.held_if_known(file.StudyInstanceUID, file.Modality):
            self.counts[THERE_ALREADY] += 1
        elif self._catalogue:
            return self._store(self._catalogue, file)
        else:
            with replacing(output_path(self.name) / f"{file.SOPInstanceUID}.dcm") as temporary:
                file.save_as(temporary)
            self.counts["stored"] += 1
        return None

    def _store(self, catalogue: Catalogue, file: pydicom.Dataset) -> str | None:
        about = f"{file.Modality} {file.SOPInstanceUID} of study {file.StudyInstanceUID}"
        if self._is_down:  # or each further file would wait for it
            self.counts["not sent"] += 1
            return f"{self.name} has stopped answering."
        try:
            warnings = patiently(partial(catalogue.server.store, file))
        except AlreadyStored:
            self.counts[THERE_ALREADY] += 1
            return None
        except (Refused, NotOffered) as refusal:
            return self.note_failure(f"The PACS refused {about}: {str(refusal).rstrip('.')}.", "refused")
        except DicomprepError as error:
            self._is_down = not isinstance(error, Interrupted) or not _answers(catalogue)
            return self.note_failure(f"{about} was not sent: {str(error).rstrip('.')}.")
        self.remarks += [printable(f"The PACS stored {about}, but {warning}.") for warning in warnings]
        self.counts["stored"] += 1
        return None

    def note_failure(self, remark: str, kind: str = "not sent") -> str:
        """Count a file that won't reach the target, and return the remark on it."""
        self.counts[kind] += 1
        self.remarks.append(printable(remark))
        return self.remarks[-1]

    def check(self) -> None:
        """Raise unless all files are at the target."""
        refused = self.counts["refused"]
        unsent = self.counts["not sent"]
        if refused + unsent and self.counts.total() == 1:
            raise DicomprepError(self.remarks[0])
        problems = [f"refused {count(refused, 'file')}"] * bool(refused)
        problems += [f"lacks {count(unsent, 'file')} that couldn't be sent"] * bool(unsent)
        if problems:
            raise DicomprepError(f"{self.name} {' and '.join(problems)}. The same command sends what is missing.")


def _answers(catalogue: Catalogue) -> bool:
    with suppress(DicomprepError):
        catalogue.server.check()
        return True
    return False


def _instances(catalogue: Catalogue, study: str, modality: str) -> set[str]:
    """The UIDs of the instances of one modality that a PACS has in a study."""
    try:
        all_series = catalogue.series_of(study)
    except Refused as refusal:
        if refusal.status != HTTPStatus.NOT_FOUND:  # as some say of a study that they don't have
            raise
        return set()
    chosen = [series for series in all_series if series.values["Modality"] in (modality, "")]
    return {uid for series in chosen for uid in catalogue.instances(series).uids}
