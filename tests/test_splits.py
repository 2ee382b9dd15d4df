"""Splits that keep identical planes together, and that are stored."""

import shutil

import numpy as np
import pytest

import dicomprep as dp
from tests.builders import cached, column, dicom, write_images
from tests.common import noise, write


@pytest.fixture(scope="module")
def fifty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fifty")
    return cached(write_images(folder / "in", 50), folder / "cache")


@pytest.fixture
def cache(fifty, tmp_path):
    return dp.Cache(shutil.copytree(fifty.path, tmp_path / "cache"))


def add(cache, *images):
    """Ingest some pairs of a Patient ID and pixels, and return their rows."""
    first = len(cache)
    for number, (patient, pixels) in enumerate(images, first):
        write(cache.path.parent / f"more/{number:04d}.dcm", dicom(pixels, PatientID=patient, InstanceNumber=number))
    cached(cache.path.parent / "more", cache.path, cache.recipe)
    cache.refresh()
    return list(range(first, len(cache)))


def sides(cache, parts):
    """Each patient's part. It fails if one is in two."""
    ids = column(cache, "patient_id")
    pairs = {(ids[row], part) for part, rows in enumerate(parts) for row in rows}
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def test_identical_planes_tie_patients_together_and_blank_ones_tie_nobody(cache):
    blank = np.zeros((24, 20), np.uint16)
    add(cache, ("001", noise(0)), ("002", noise(1)), *((f"{n:03d}", blank) for n in range(50)))
    for seed, rows in [(seed, rows) for seed in range(10) for rows in (None, range(50))]:
        parts = dp.split(cache, (0.5, 0.5), rows=rows, seed=seed)
        found = sides(cache, parts)
        assert found["000"] == found["001"] == found["002"]
        assert abs(len(parts[0]) - len(parts[1])) <= 2


def test_a_logo_that_all_patients_have_ties_them_only_if_it_is_among_the_rows(cache):
    add(cache, *((f"{n:03d}", noise(99)) for n in range(50)))
    assert list(map(len, dp.split(cache, rows=range(50)))) == [40, 10]
    with pytest.raises(dp.DicomprepError, match="rows 50 and 99, tie too many"):
        dp.split(cache)


def test_stored_patients_keep_their_side_and_newcomers_fill_up_the_shares(cache, tmp_path):
    file = tmp_path / "split.csv"
    first = dp.split(cache, file=file)
    assert all(map(np.array_equal, first, dp.split(cache)))
    before = sides(cache, first)
    dp.erase(cache, rows=first[1][:5])
    add(cache, *((f"{n:03d}", noise(100 + n)) for n in range(45, 100)))
    parts = dp.split(cache, seed=7, file=file)
    after = sides(cache, parts)
    assert all(after.get(patient, side) == side for patient, side in before.items())
    assert list(map(len, parts)) == [80, 20]
    written = file.stat().st_mtime_ns
    assert dp.split(cache, (0.5, 0.5), rows=parts[0][:3], file=file)[1].size == 0
    assert file.stat().st_mtime_ns == written


def test_a_stored_split_holds_on_a_pseudonymised_copy_and_on_a_cache_of_other_images(cache, tmp_path):
    file = tmp_path / "split.csv"
    parts = dp.split(cache, file=file)
    dp.copy_cache(cache, tmp_path / "copy", key=tmp_path / "secret.key", allow="secondary-capture")
    true_rows = dp.reveal_rows(cache, tmp_path / "secret.key", tmp_path / "copy")
    on_the_copy = dp.split(tmp_path / "copy", seed=1, file=file)
    assert all(map(np.array_equal, parts, (np.sort(true_rows[rows]) for rows in on_the_copy)))
    for number in range(1, 50):
        write(tmp_path / f"later/{50 - number}.dcm", dicom(noise(200 + number), PatientID=f"{number:03d}"))
    later = cached(tmp_path / "later", tmp_path / "another", dp.Recipe(8))
    assert sides(later, dp.split(later, file=file)).items() < sides(cache, parts).items()


def test_what_would_join_two_stored_sides_is_left_out(cache, tmp_path):
    file = tmp_path / "split.csv"
    (train, *_), (test, *_) = dp.split(cache, file=file)
    ids = column(cache, "patient_id")
    twin, *torn = add(
        cache,
        ("new", noise(test)),
        (ids[test], noise(train)),
        *((patient, noise(300)) for patient in (ids[train], ids[test])),
    )
    with pytest.warns(UserWarning, match="Left out"):
        parts = dp.split(cache, file=file)
    assert train in parts[0] and test in parts[1] and twin in parts[1]
    assert not np.isin(torn, np.concatenate(parts)).any()


def test_a_file_that_a_spreadsheet_has_saved_gives_the_same_split(fifty, tmp_path):
    file = tmp_path / "split.csv"
    parts = dp.split(fifty, file=file)
    header, *lines = file.read_text().replace(",", ";").splitlines()
    file.write_bytes("\r\n".join([header.title(), *reversed(lines), ";"]).encode("utf-8-sig"))
    assert all(map(np.array_equal, parts, dp.split(fifty, seed=5, file=file)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.rsplit("owner", 1)[0], "has lost lines"),
        (lambda text: text.replace("parts,2", "parts,3"), "into 3 parts, not 2"),
        (lambda text: text.replace("split,1", "split,2"), "format version 2"),
        (lambda text: text + "owner-1,test", "line 105"),
        (lambda text: "patient,finding\n1,2", "not a split"),
    ],
)
def test_a_wrong_file_is_refused_and_left_alone(fifty, tmp_path, change, message):
    file = tmp_path / "split.csv"
    dp.split(fifty, file=file)
    file.write_text(text := change(file.read_text()))
    with pytest.raises(dp.DicomprepError, match=message):
        dp.split(fifty, file=file)
    assert file.read_text() == text
