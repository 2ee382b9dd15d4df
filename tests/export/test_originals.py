"""What a SEG and a report copy from the header of a source."""

import io
import warnings

import highdicom
import numpy as np
import pydicom
import pytest

import dicomprep as dp
from dicomprep.export.originals import read_headers
from dicomprep.sources.base import Access
from tests.builders import cached, dicom, item
from tests.common import write

UIDS = {"StudyInstanceUID": "1.2", "SeriesInstanceUID": "1.2.3"}
#: A character set, a text in it, and that text. The escape sequences are those of PS3.3 C.12.1.1.2.
TEXTS = [
    ("ISO_IR 100", b"Sch\xe4del", "Schädel"),
    ("ISO_IR 144", b"\xb3\xde\xdb\xde\xd2\xd0", "Голова"),
    ("ISO_IR 203", b"C\xbdur", "Cœur"),
    ("ISO_IR 192", b"Sch\xc3\xa4del", "Schädel"),
    ("GBK", b"\x81\x5c", "乗"),  # its second byte is a backslash
    (["", "ISO 2022 IR 87"], b"\x1b$B;3ED\x1b(B", "山田"),
    (["", "ISO 2022 IR 149"], b"\x1b$)C\xc8\xab", "홍"),
    (["", "ISO 2022 IR 58"], b"CT \x1b$)A\xd5\xc5", "CT 张"),
    (["ISO 2022 IR 100", "ISO 2022 IR 203"], b"\xe4\x1b-b\xbd", "äœ"),
]


def copies(folder, data):
    """A SEG and a Structured Report of one file, as they are read back."""
    cache = cached(write(folder / "image.dcm", data), folder / "cache", dp.Recipe(4))
    stream = io.BytesIO()
    with warnings.catch_warnings(action="error"):
        dp.export_masks(cache, [0], np.ones((1, 4, 4), bool), folder / "seg.dcm")
        (header,) = read_headers(cache, cache.index.to_pylist(), Access(), "A report").values()
    title = highdicom.sr.CodedConcept("126000", "DCM", "Imaging Measurement Report")
    content = highdicom.sr.ContainerContentItem(title)
    content.ContentSequence = [highdicom.sr.TextContentItem(title, "none", "CONTAINS")]
    with warnings.catch_warnings(action="ignore"):
        report = highdicom.sr.ComprehensiveSR(
            [header], content, "1.4", 1, "1.4.1", 1, specific_character_set="ISO_IR 192"
        )
        report.save_as(stream)
    return pydicom.dcmread(folder / "seg.dcm"), pydicom.dcmread(io.BytesIO(stream.getvalue()))


@pytest.mark.parametrize(("character_set", "data", "text"), TEXTS)
def test_text_stays_the_same_at_any_depth(tmp_path, character_set, data, text):
    blank = "#" * len(data)  # stands in for the bytes, so that pydicom's encoder has no part in them
    greek = item(SpecificCharacterSet="ISO_IR 126", CodeMeaning="Κεφαλή")
    code = item(CodeMeaning=blank, EquivalentCodeSequence=[item(CodeMeaning=blank), greek])
    elements = {"PatientName": f"{blank}^A", "StudyDescription": blank, "ProcedureCodeSequence": [code]}
    syntax = "implicit" if len(data) % 2 else "explicit"
    with warnings.catch_warnings(action="ignore"):
        file = dicom(np.eye(4, dtype=np.uint8), syntax, SpecificCharacterSet=character_set, **UIDS, **elements)
    for copy in copies(tmp_path, file.replace(blank.encode(), data)):
        (procedure,) = copy.ProcedureCodeSequence
        assert (copy.PatientName, copy.StudyDescription, procedure.CodeMeaning) == (f"{text}^A", text, text)
        assert [inner.CodeMeaning for inner in procedure.EquivalentCodeSequence] == [text, "Κεφαλή"]


@pytest.mark.filterwarnings("ignore:The value length")
def test_text_that_is_too_long_is_kept_only_where_a_pacs_files_by_it(tmp_path):
    file = dicom(np.eye(4, dtype=np.uint8), StudyID="S" * 17, AccessionNumber="A" * 17, **UIDS)
    for copy in copies(tmp_path, file):
        assert (copy.StudyID, copy.AccessionNumber) == ("", "A" * 17)


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_dates_and_times_are_valid_or_empty(tmp_path):
    clocks = {"StudyDate": "1997.04.24", "StudyTime": "14:04:38", "PatientBirthDate": "***"}
    for copy in copies(tmp_path, dicom(np.eye(4, dtype=np.uint8), **clocks, **UIDS)):
        assert (copy.StudyDate, copy.StudyTime, copy.PatientBirthDate) == ("19970424", "140438", "")
