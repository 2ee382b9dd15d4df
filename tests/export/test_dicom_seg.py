"""The SEG that is written for each kind of source, as pydicom, highdicom and dciodvfy read it."""

import hashlib
import shutil
import subprocess
import warnings
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import pytest
from pydicom import uid

import dicomprep as dp
from dicomprep.export.dicom_seg import seg_series_uid
from dicomprep.export.segmentations import write_segmentations
from dicomprep.sources.base import Access
from tests.builders import cached, dicom, item
from tests.common import write

SHAPE = (5, 7)  # so that a frame ends within a byte
CORONAL = [1, 0, 0, 0, 0, -1]  # its normal is (0, 1, 0)
STUDY = {"PatientID": "P1", "PatientName": "Doe^Jo", "StudyInstanceUID": "1.2", "SeriesInstanceUID": "1.2.3"}
MODEL = {"model": "unet.safetensors", "model_sha256": "ab" * 32}
OTHER_MODEL = {"model": "unet.safetensors", "model_sha256": "cd" * 32}


def image(number, frames, sop_class, modality, **elements):
    pixels = np.random.default_rng(number).integers(0, 255, (frames, *SHAPE), np.uint8)
    own = {"SOPClassUID": sop_class, "SOPInstanceUID": f"1.2.3.{number}", "Modality": modality}
    return dicom(pixels, **STUDY | own | elements)


def classic(number, y, **elements):
    place = {"ImagePositionPatient": [1, y, 9], "ImageOrientationPatient": CORONAL, "PixelSpacing": [0.5, 2]}
    return image(number, 1, uid.CTImageStorage, "CT", FrameOfReferenceUID="1.9", **place | elements)


def enhanced(number, ys):
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=CORONAL)],
        PixelMeasuresSequence=[item(PixelSpacing=[0.5, 2], SliceThickness=3)],
    )
    groups = [item(PlanePositionSequence=[item(ImagePositionPatient=[1, y, 9])]) for y in ys]
    elements = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": groups}
    return image(number, len(ys), uid.EnhancedCTImageStorage, "CT", FrameOfReferenceUID="1.9", **elements)


def spect():
    elements = {
        "ImageType": ["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"],
        "DetectorInformationSequence": [item(ImagePositionPatient=[1, 9, 9], ImageOrientationPatient=CORONAL)],
        "SliceVector": [1, 2, 3, 4],
        "SpacingBetweenSlices": -3,
        "PixelSpacing": [0.5, 2],
    }
    return image(1, 4, uid.NuclearMedicineImageStorage, "NM", FrameOfReferenceUID="1.9", **elements)


def radiograph(**elements):
    return image(1, 1, uid.ComputedRadiographyImageStorage, "CR", **{"PatientOrientation": ["L", "F"]} | elements)


#: The files of each kind of source, and the y of each of their frames in turn.
SOURCES = {
    "classic": (lambda: [classic(n, y, StudyID="IS_OVER_16_CHARACTERS") for n, y in enumerate([3, 0, 6])], [3, 0, 6]),
    "enhanced": (lambda: [enhanced(1, [6, 3, 0])], [6, 3, 0]),
    "split": (lambda: [enhanced(1, [0, 6]), enhanced(2, [3, 9])], [0, 6, 3, 9]),
    "spect": (lambda: [spect()], [9, 6, 3, 0]),
    "phases": (lambda: [classic(n, 3 * (n % 2), TriggerTime=n // 2 * 400) for n in range(4)], [0, 3, 0, 3]),
    "radiograph": (lambda: [radiograph()], [None]),
    "clip": (lambda: [image(1, 3, uid.UltrasoundMultiFrameImageStorage, "US")], [None] * 3),
}


def cache_of(files, folder):
    for number, data in enumerate(files):
        write(folder / "in" / f"{number}.dcm", data)
    return cached(folder / "in", folder / "cache", dp.Recipe(SHAPE, "stretch"))


def random_masks(rows):
    return np.random.default_rng(1).random((rows, 2, *SHAPE)) < 0.4


def exported(cache, path, masks=None, rows=None, **settings):
    rows = cache.rows if rows is None else rows
    with warnings.catch_warnings(action="error"):
        dp.export_masks(cache, rows, random_masks(len(rows)) if masks is None else masks, path, **settings)
    return pydicom.dcmread(path)


@pytest.fixture(scope="module", params=SOURCES)
def written(request, tmp_path_factory):
    """A cache of one kind of source, the y of its rows, and the path of a SEG of `random_masks` on it."""
    files, ys = SOURCES[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    with warnings.catch_warnings(action="ignore"):
        cache = cache_of(files(), folder)
    exported(cache, folder / "seg.dcm", model=MODEL if len(ys) == 4 else None)
    return cache, ys, folder / "seg.dcm"


@pytest.fixture(scope="module")
def ct(tmp_path_factory):
    return cache_of([classic(number, 3 * number) for number in range(3)], tmp_path_factory.mktemp("ct"))


def test_each_frame_lies_on_the_frame_that_it_refers_to(written):
    cache, ys, path = written
    masks = random_masks(len(ys))
    records = cache.index.to_pylist()
    rows = {(record["sop_uid"], record["frame"] + 1): record["row"] for record in records}
    seg = pydicom.dcmread(path)
    assert seg.NumberOfFrames == 2 * len(ys)
    for pixels, groups in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
        (source,) = groups.DerivationImageSequence[0].SourceImageSequence
        assert ("ReferencedFrameNumber" in source) == any(record["frame"] for record in records)
        row = rows[source.ReferencedSOPInstanceUID, source.get("ReferencedFrameNumber", 1)]
        assert np.array_equal(pixels, masks[row, groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1])
        if ys[row] is not None:
            assert groups.PlanePositionSequence[0].ImagePositionPatient == [1, ys[row], 9]
    if ys[0] is not None:
        (shared,) = seg.SharedFunctionalGroupsSequence
        (measures,) = shared.PixelMeasuresSequence
        assert shared.PlaneOrientationSequence[0].ImageOrientationPatient == CORONAL
        assert (measures.PixelSpacing, measures.SliceThickness, measures.SpacingBetweenSlices) == ([0.5, 2], 3, 3)
    assert np.array_equal(dp.join_masks(cache, path).take(cache.rows), masks)


def test_highdicom_finds_the_masks_of_a_source(written):
    cache, ys, path = written
    seg = highdicom.seg.segread(path)
    first = cache.index["sop_uid"][0].as_py()
    if cache.index["frame"][-1].as_py():
        found = seg.get_pixels_by_source_frame(first, [1])
    else:
        found = seg.get_pixels_by_source_instance([first])
    assert np.array_equal(np.moveaxis(found[0], -1, 0), random_masks(len(ys))[0])


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dciodvfy, from dicom3tools")
def test_dciodvfy_finds_no_error(written):
    lines = subprocess.run(["dciodvfy", written[2]], capture_output=True, text=True).stderr.splitlines()
    assert "Segmentation" in lines and not [line for line in lines if "Error" in line]


def test_what_a_viewer_shows(tmp_path):
    seg = exported(cache_of([radiograph()], tmp_path), tmp_path / "seg.dcm", names=["Lunge", "Herz"])
    assert (seg.SeriesDescription, seg.PatientOrientation, seg.SegmentsOverlap) == (
        "Masks: Lunge, Herz",
        ["L", "F"],
        "YES",
    )
    assert [segment.SegmentAlgorithmType for segment in seg.SegmentSequence] == ["MANUAL"] * 2
    first, second = (segment.RecommendedDisplayCIELabValue for segment in seg.SegmentSequence)
    # sRGB (255, 176, 0) is about L* 77.5, a* 18, b* 81; scaled by PS3.3 C.10.7.1.1.
    assert np.array(first) / (655.35, 257, 257) - (0, 128, 128) == pytest.approx([77.5, 18, 81], abs=1)
    assert first != second


def test_frames_of_a_clip_that_were_not_exported_stay_unknown(tmp_path):
    cache = cache_of(SOURCES["clip"][0](), tmp_path)
    masks = random_masks(2) & np.array([True, False])[:, None, None, None]
    exported(cache, tmp_path / "seg.dcm", masks, rows=[1, 2])
    joined = dp.join_masks(cache, tmp_path / "seg.dcm")
    assert joined.rows.tolist() == [1, 2] and np.array_equal(joined.take([1, 2]), masks)


def test_a_phase_with_empty_masks_is_annotated(tmp_path):
    cache = cache_of(SOURCES["phases"][0](), tmp_path)
    masks = random_masks(4) & np.array([True, True, False, False])[:, None, None, None]
    exported(cache, tmp_path / "seg.dcm", masks)
    assert np.array_equal(dp.join_masks(cache, tmp_path / "seg.dcm").take(range(4)), masks)


def test_images_of_two_sizes_are_refused(tmp_path):
    cache = cache_of([radiograph(), dicom(np.eye(4, dtype=np.uint8), **STUDY)], tmp_path)
    with pytest.raises(dp.DicomprepError, match="one size"):
        exported(cache, tmp_path / "seg.dcm")


def test_a_prediction_names_its_checkpoint(ct, tmp_path):
    checkpoint = write(tmp_path / "unet.safetensors", b"weights")
    digest = hashlib.sha256(b"weights").hexdigest()
    seg = exported(ct, tmp_path / "seg.dcm", model=checkpoint)
    assert seg.SeriesInstanceUID == seg_series_uid(digest, "1.2", "1.2.3")
    for segment in seg.SegmentSequence:
        (algorithm,) = segment.SegmentationAlgorithmIdentificationSequence
        assert segment.SegmentAlgorithmType == "AUTOMATIC"
        assert (algorithm.AlgorithmName, algorithm.AlgorithmVersion) == ("unet.safetensors", digest)


@pytest.mark.parametrize("model", ["no such file", {"model": "unet"}, 3])
def test_a_model_must_be_a_checkpoint(ct, tmp_path, model):
    with pytest.raises(dp.DicomprepError, match="checkpoint"):
        exported(ct, tmp_path / "seg.dcm", model=model)


def test_uids_follow_the_patient_the_model_and_the_masks(ct, tmp_path):
    def uids(cache=ct, **settings):
        seg = exported(cache, tmp_path / "seg.dcm", **settings)
        return seg.SOPInstanceUID, seg.SeriesInstanceUID

    twin = cache_of([classic(number, 3 * number, PatientID="P2") for number in range(3)], tmp_path)
    masks = random_masks(3)
    predicted = uids(model=MODEL)
    assert predicted == uids(model=MODEL | {"model": "renamed"}, rows=[2, 1, 0], masks=masks[::-1])
    assert uids() == uids()
    different = [predicted, uids(), uids(twin), uids(masks=~masks), uids(model=OTHER_MODEL)]
    assert len(set(np.ravel(different))) == 2 * len(different)
    for instance, series in (uids(model=MODEL, masks=~masks), uids(twin, model=MODEL)):
        assert instance != predicted[0] and series == predicted[1]


def test_predictions_are_joined_only_on_request(ct, tmp_path):
    masks = random_masks(3)
    (line,) = write_segmentations([(ct, ct.rows, masks)], ["a", "b"], MODEL, tmp_path, "seg", None, Access(), print)
    write(tmp_path / "0-notes.pdf", b"no mask")
    with pytest.raises(dp.DicomprepError, match="prediction of the model unet.safetensors.*predictions=True"):
        dp.join_masks(ct, tmp_path)
    alone = write(tmp_path / "masks/a.dcm", Path(line["file"]).read_bytes())
    assert np.array_equal(dp.join_masks(ct, alone.parent).take(ct.rows), masks)  # nothing else can be meant
    alone.unlink()
    for joined in (dp.join_masks(ct, tmp_path, predictions=True), dp.join_masks(ct, [line["file"]])):
        assert np.array_equal(joined.take(ct.rows), masks)

    exported(ct, tmp_path / "drawn.dcm", ~masks[:, :1], names=["a"])
    with warnings.catch_warnings(action="error"):
        joined = dp.join_masks(ct, tmp_path, ["a", "b"], absent="empty")
    assert np.array_equal(joined.take(ct.rows)[:, 0], ~masks[:, 0]) and not joined.take(ct.rows)[:, 1].any()
    (record,) = (record for record in joined.report.to_pylist() if record["file"] == line["file"])
    assert not record["placed"] and "prediction" in record["note"]


@pytest.mark.parametrize("author", ["dicomprep 0.2", "another maker", "a corrector"])
def test_other_automatic_masks_are_joined(ct, tmp_path, author):
    seg = exported(ct, tmp_path / "seg.dcm", model=MODEL)
    for segment in seg.SegmentSequence:
        (algorithm,) = segment.SegmentationAlgorithmIdentificationSequence
        if author == "dicomprep 0.2":
            del algorithm.AlgorithmSource
            algorithm.update({"AlgorithmName": "dicomprep", "AlgorithmVersion": "0.2.0"})
        elif author == "another maker":
            algorithm.AlgorithmSource = "Acme"
        elif segment.SegmentNumber == 2:
            segment.SegmentAlgorithmType = "SEMIAUTOMATIC"
    seg.save_as(tmp_path / "seg.dcm")
    assert np.array_equal(dp.join_masks(ct, tmp_path).take(ct.rows), random_masks(3))
