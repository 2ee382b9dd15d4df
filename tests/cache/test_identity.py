import shutil

import xxhash

from dicomprep.cache.identity import RowIdentities, identities
from tests.builders import cached, dicom, write_images
from tests.common import noise, write


def test_an_identity_is_made_of_pixels_alone(tmp_path):
    cache = cached(write_images(tmp_path / "in", 3), tmp_path / "cache")
    renamed = cached(write_images(tmp_path / "other", 3, PatientID="X", StudyInstanceUID="1.9"), tmp_path / "renamed")
    expected = [xxhash.xxh3_64_intdigest(plane.tobytes()) for plane in cache]
    assert identities(cache, cache.rows).tolist() == identities(renamed, cache.rows).tolist() == expected


def test_it_survives_moving_appending_and_revising_but_not_another_patient(tmp_path):
    first = cached(write_images(tmp_path / "in", 3), tmp_path / "cache")
    shown = RowIdentities.of(first, first.rows)
    moved = shutil.move(first.path, tmp_path / "moved")
    write_images(tmp_path / "in", 1, first=3)
    for seed, patient in ((7, "001"), (8, "001"), (8, "corrected")):
        write(tmp_path / "in/0001.dcm", dicom(noise(seed), PatientID=patient))
        assert shown.mismatch(cached(tmp_path / "in", moved)) is None
    assert "row 1 holds another image" in shown.mismatch(cached(tmp_path / "in", tmp_path / "rebuilt"))
    assert "no row 2" in shown.mismatch(cached(tmp_path / "in/0000.dcm", tmp_path / "short"))
