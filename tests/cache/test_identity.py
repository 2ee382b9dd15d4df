import shutil

import numpy as np
import pytest
import xxhash

import dicomprep as dp
from dicomprep.cache.identity import RowIdentities
from tests.builders import cached, dicom, write_images
from tests.common import noise, write


def test_an_identity_is_made_of_pixels_alone(tmp_path):
    cache = cached(write_images(tmp_path / "in", 3), tmp_path / "cache")
    renamed = cached(write_images(tmp_path / "other", 3, PatientID="X", StudyInstanceUID="1.9"), tmp_path / "renamed")
    expected = [xxhash.xxh3_64_intdigest(plane.tobytes()) for plane in cache]
    assert cache.identities(cache.rows).tolist() == renamed.identities(cache.rows).tolist() == expected


def test_it_survives_moving_appending_and_revising_but_not_another_patient(tmp_path):
    first = cached(write_images(tmp_path / "in", 3), tmp_path / "cache")
    shown = RowIdentities.of_planes(first, first.rows)
    moved = shutil.move(first.path, tmp_path / "moved")
    write_images(tmp_path / "in", 1, first=3)
    for seed, patient in ((7, "001"), (8, "001"), (8, "corrected")):
        write(tmp_path / "in/0001.dcm", dicom(noise(seed), PatientID=patient))
        assert shown.mismatch(cached(tmp_path / "in", moved)) is None
    assert "row 1 holds another image" in shown.mismatch(cached(tmp_path / "in", tmp_path / "rebuilt"))
    assert "no row 2" in shown.mismatch(cached(tmp_path / "in/0000.dcm", tmp_path / "short"))


def test_annotations_follow_the_images_and_not_their_names(tmp_path):
    """The same images under other names or another window are accepted, and other images of the same names are not."""
    cache = cached(write_images(tmp_path / "in", 2), tmp_path / "cache")
    labels = dp.join_labels(cache, {"path": ["0000.dcm", "0001.dcm"], "y": ["a", "b"]}, "y")
    dp.join_masks(cache, np.ones((2, 16, 16), bool)).save(tmp_path / "masks.npz")
    for number in range(2):
        write(tmp_path / f"renamed/x{number}", dicom(noise(number), SOPInstanceUID=f"1.{number}"))
        write(tmp_path / f"other/000{number}.dcm", dicom(noise(number + 5), SOPInstanceUID=...))
    windowed = cached(tmp_path / "in", tmp_path / "windowed", dp.Recipe(16, window=(5, 50)))
    for annotation in (labels, dp.Masks.load(tmp_path / "masks.npz")):
        for same in (cached(tmp_path / "renamed", tmp_path / "same"), windowed):
            assert len(next(iter(dp.Loader(same, labels=annotation))).labels) == 2
        with pytest.raises(dp.DicomprepError, match="row 0 holds another image"):
            dp.Loader(cached(tmp_path / "other", tmp_path / "wrong"), labels=annotation)
