"""Running ingest again."""

import os
import shutil

import numpy as np
import pytest

import dicomprep as dp
from tests.builders import cached, column, ct_slice, dicom, reasons, tree, write_images
from tests.common import noise, write

RECIPE = dp.Recipe(16)


@pytest.fixture
def source(tmp_path):
    cached(write_images(tmp_path / "in", 3, first=1), tmp_path / "out")
    return tmp_path / "in"


def again(source):
    report = dp.ingest(source, source.parent / "out", RECIPE, workers=1, progress=False)
    return report, dp.Cache(source.parent / "out")


def plane(pixels):
    return dp.preprocess(dicom(pixels), RECIPE)[0]


def test_nothing_new_reads_and_writes_nothing(source):
    before = tree(source.parent / "out")
    report, cache = again(source)
    assert (report.bytes_in, report.unchanged, tree(cache.path)) == (0, 3, before)


def test_new_files_get_new_rows_and_an_open_cache_is_undisturbed(source):
    opened = dp.Cache(source.parent / "out")
    write_images(source, 1, first=0)
    write(source / "0002.dcm", dicom(noise(9), PatientID="002"))
    (source / "0003.dcm").unlink()
    report, cache = again(source)
    assert column(cache, "path") == ["0001.dcm", "0002.dcm", "0003.dcm", "0000.dcm"]
    assert np.array_equal(cache[:], [plane(noise(n)) for n in (1, 9, 3, 0)])
    assert (report.images, report.changed, report.unchanged, column(cache, "revision")) == (2, 1, 1, [0, 1, 0, 0])
    assert np.array_equal(opened[:], [plane(noise(n)) for n in (1, 2, 3)])
    assert len(opened.index) == 3
    opened.refresh()
    assert np.array_equal(opened[:], cache[:])
    assert dp.verify(cache.path).ok


def test_a_change_that_keeps_size_and_date_is_seen(source):
    path = source / "0001.dcm"
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data[: -noise(7).nbytes] + noise(7).tobytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert np.array_equal(again(source)[1][0], plane(noise(7)))


def test_a_file_that_breaks_leaves_a_stale_row_until_it_is_mended(source):
    write(source / "0002.dcm", dicom(noise(8))[:-100])
    _, cache = again(source)
    assert (cache.rows.tolist(), reasons(cache)) == ([0, 2], {"0002.dcm": "truncated"})
    with pytest.raises(dp.DicomprepError, match="Row 1 .* is stale"):
        cache[1]
    assert [batch.rows.tolist() for batch in dp.Loader(cache)] == [[0, 2]]
    write(source / "0002.dcm", dicom(noise(8), PatientID="002"))
    _, cache = again(source)
    assert (len(cache), reasons(cache), np.array_equal(cache[1], plane(noise(8)))) == (3, {}, True)


def test_a_file_that_gains_and_loses_frames(source):
    frames = noise(0, (3, 24, 20))
    write(source / "0001.dcm", dicom(frames, PatientID="001"))
    assert np.array_equal(again(source)[1][[0, 3, 4]], [plane(frame) for frame in frames])
    write(source / "0001.dcm", dicom(frames[:2], PatientID="001"))
    assert again(source)[1].rows.tolist() == [0, 1, 2, 3]


def test_failures_are_tried_again_and_forgotten_once_gone(source):
    write_images(source, 1, first=4)
    assert reasons(cached(source, source.parent / "out", limits=dp.Limits(pixels=9))) == {"0004.dcm": "over-limit"}
    write(source / "empty", b"")
    assert (len(again(source)[1]), reasons(again(source)[1])) == (4, {"empty": "empty"})
    (source / "empty").unlink()
    assert reasons(again(source)[1]) == {}


def test_a_copy_gets_its_own_row_when_its_original_changes(source):
    shutil.copy(source / "0001.dcm", source / "copy")
    assert reasons(again(source)[1]) == {"copy": "duplicate"}
    write(source / "0001.dcm", dicom(noise(9), PatientID="001"))
    _, cache = again(source)
    assert (column(cache, "path")[3], reasons(cache), np.array_equal(cache[3], plane(noise(1)))) == ("copy", {}, True)


@pytest.mark.parametrize("by_copying", [False, True])
def test_moving_the_source_and_the_cache_starts_nothing_over(source, tmp_path, by_copying):
    (tmp_path / "new").mkdir()
    for name in ("in", "out"):
        if by_copying:
            shutil.copytree(tmp_path / name, tmp_path / "new" / name, copy_function=shutil.copyfile)
            shutil.rmtree(tmp_path / name)
        else:
            (tmp_path / name).rename(tmp_path / "new" / name)
    report, cache = again(write_images(tmp_path / "new/in", 1, first=4))
    assert (report.images, report.unchanged, len(cache), reasons(cache)) == (1, 3, 4, {})
    assert cache.sources == [str(tmp_path / "new/in")]


def test_another_folder_with_the_same_names_is_no_move(source, tmp_path):
    shutil.rmtree(source)
    for number in (1, 2, 3):
        write(tmp_path / f"other/{number:04d}.dcm", dicom(noise(number + 10)))
    _, cache = again(tmp_path / "other")
    assert np.array_equal(cache[:], [plane(noise(n)) for n in (1, 2, 3, 11, 12, 13)])


@pytest.mark.parametrize("window", ["minmax", "percentile"])
def test_one_range_serves_a_stack_and_follows_it_as_it_grows(tmp_path, window):
    recipe = dp.Recipe((24, 20), dtype="uint16", window=window, scope="series", percentiles=(5, 90))
    slices = np.stack([noise(z, top=500 * (z + 1)) for z in range(4)])

    def expected(pixels):
        low, high = np.percentile(pixels, [5, 90] if window == "percentile" else [0, 100])
        return pytest.approx(((pixels - low) / (high - low)).clip(0, 1) * 65535, abs=0.55)

    for z in range(3):
        write(tmp_path / f"in/{z}", ct_slice(slices[z], z, EchoNumbers=1))
    write(tmp_path / "in/copy", ct_slice(slices[0], 0, EchoNumbers=1))
    write(tmp_path / "in/echo", ct_slice(slices[3], 0, EchoNumbers=2))
    cache = cached(tmp_path / "in", tmp_path / "out", recipe)
    assert (cache[:3], cache[3]) == (expected(slices[:3]), expected(slices[3]))
    assert np.array_equal(dp.preprocess(tmp_path / "in/1", recipe)[0], cache[1])
    assert np.array_equal(dp.preprocess([tmp_path / f"in/{z}" for z in range(3)], recipe), cache[:3])
    write(tmp_path / "in/late", ct_slice(slices[3], 3, EchoNumbers=1))
    cache = cached(tmp_path / "in", tmp_path / "out", recipe)
    assert (cache[[0, 1, 2, 4]], cache[3]) == (expected(slices), expected(slices[3]))
    assert (len(cache), reasons(cache)) == (5, {"copy": "duplicate"})


def test_a_file_keeps_its_row_when_reached_from_another_folder(tmp_path):
    cached(write_images(tmp_path / "in/sub", 1), tmp_path / "out")
    write(tmp_path / "in/sub/0000.dcm", dicom(noise(9), PatientID="000"))
    assert np.array_equal(cached(tmp_path / "in", tmp_path / "out")[:], [plane(noise(9))])


def test_a_stack_that_grows_without_its_old_files_keeps_one_scale(tmp_path):
    recipe = dp.Recipe((1, 4), "stretch", window="minmax", scope="series")
    first = write(tmp_path / "in/0", ct_slice([[0, 100, 200, 255]], 0))
    cached(first.parent, tmp_path / "out", recipe)
    first.unlink()
    cache = cached(write(tmp_path / "in/1", ct_slice([[10, 20, 100, 300]], 1)), tmp_path / "out", recipe)
    assert cache[:].tolist() == [[[0, 100, 200, 255]], [[10, 20, 100, 255]]]


@pytest.mark.parametrize("other", [{"PatientID": "other"}, {"PatientID": "001", "IssuerOfPatientID": "B"}])
def test_a_row_never_passes_to_another_patient(source, other):
    write(source / "0001.dcm", dicom(noise(1), PatientID="001", IssuerOfPatientID="A"))
    masks = dp.join_masks(again(source)[1], np.ones((2, *RECIPE.shape), bool), rows=[0, 1])
    write(source / "0001.dcm", dicom(noise(9), **other))
    with pytest.warns(UserWarning, match="old rows are stale"):
        report, cache = again(source)
    assert (cache.rows.tolist(), report.reused, np.array_equal(cache[3], plane(noise(9)))) == ([1, 2, 3], 1, True)
    assert [batch.rows.tolist() for batch in dp.Loader(cache, labels=masks)] == [[1]]
    assert dp.verify(cache.path).ok and again(source)[0].unchanged == 3


def test_the_same_pixels_under_a_corrected_id_keep_their_row(source):
    write(source / "0001.dcm", dicom(noise(1), PatientID="corrected"))
    assert column(again(source)[1], "patient_id") == ["corrected", "002", "003"]


def test_a_new_tag_is_read_from_all_sources_and_unknown_where_a_file_is_gone(tmp_path):
    for name, first in (("a", 0), ("b", 2)):
        cached(write_images(tmp_path / name, 2, first, StationName="North"), tmp_path / "out")
    (tmp_path / "a/0001.dcm").unlink()
    with pytest.warns(UserWarning, match="unknown for 1 cached file .* 0001.dcm"):
        cache = cached(tmp_path / "b", tmp_path / "out", tags="StationName")
    assert column(cache, "StationName") == ["North", None, "North", "North"]
    assert cache.select("StationName=North", rows=[0, 2]).tolist() == [0, 2]
    with pytest.raises(dp.DicomprepError, match="StationName of 1 row .* row 1, is unknown"):
        cache.select("StationName!=North")
