"""Tests that test_real_servers.py runs in a network of their own."""

import numpy as np
import pytest
import requests

import dicomprep as dp
from tests.builders import SAMPLES, cached, column, dicom
from tests.common import ROOT, noise, write
from tests.pacs.holdings import cached_uids, series
from tests.pacs.real_servers import ADDRESS, BY_GET, BY_MOVE, DIMSE_URL, WEB_URL, dcmqrscp, orthanc, upload
from tests.test_docs import run_page

WAYS = [(WEB_URL, {}), (DIMSE_URL, BY_GET), (DIMSE_URL, BY_MOVE)]


def files_in(*syntaxes):
    """The sample CT and two radiographs, an image in each of some syntaxes, and one of a retired class."""
    paths = [*SAMPLES.glob("ct/*.dcm"), *sorted(SAMPLES.glob("chest/*.dcm"))[:2]]
    uids = {"PatientID": "P1", "StudyInstanceUID": "1.1", "SeriesInstanceUID": "1.1.1"}
    mixed = [dicom(noise(number), syntax, **uids) for number, syntax in enumerate(syntaxes)]
    retired = dicom(
        noise(99), SOPClassUID="1.2.840.10008.5.1.4.1.1.6", Modality="US", **uids | {"SeriesInstanceUID": "1.1.2"}
    )
    return [path.read_bytes() for path in paths] + mixed + [retired]


def from_a_folder(files, folder):
    for number, data in enumerate(files):
        write(folder / f"in/{number:02}.dcm", data)
    return cached(folder / "in", folder / "local", dp.Recipe(32))


def assert_equal(cache, local):
    rows = [column(cache, "sop_uid").index(uid) for uid in column(local, "sop_uid")]
    assert len(cache) == len(local) and np.array_equal(cache[rows], local[:])
    own = ["row", "path", "shard", "slot"]
    assert cache.index.take(rows).drop_columns(own).equals(local.index.drop_columns(own))


def assert_masks_come_back(cache, url, options):
    rows = max(cache.stacks(), key=len).rows
    masks = np.zeros((len(rows), 1, 32, 32), bool)
    masks[2:5, :, 8:16, 4:20] = True
    dp.export_masks(cache, rows, masks, url, names=["box"], storage_options=options)
    assert np.array_equal(dp.join_masks(cache, url, storage_options=options).take(rows), masks)


def test_the_guide(tmp_path, monkeypatch, request):
    with orthanc(tmp_path / "orthanc"):
        run_page(ROOT / "docs/pacs.md", tmp_path, monkeypatch, request)
        reports = requests.get(f"{ADDRESS}/dicom-web/instances", {"Modality": "SR"}).json()
    studies = column(dp.Cache(tmp_path / "cache"), "study_uid")
    assert len(reports) == 16 and sorted(report["0020000D"]["Value"][0] for report in reports) == sorted(studies)
    assert len((tmp_path / "tonight.csv").read_text().splitlines()) == 1


def test_from_orthanc_as_from_a_folder(tmp_path, monkeypatch):
    files = files_in("implicit", "big-endian", "rle", "jpeg-lossless", "jpeg-ls", "jpeg-2000")
    local = from_a_folder(files, tmp_path)
    with orthanc(tmp_path / "orthanc", files, AuthenticationEnabled=True, RegisteredUsers={"ann": "secret"}):
        with pytest.raises(dp.DicomprepError, match="refuses the credentials"):
            cached(WEB_URL.replace("//", "//ann:wrong@"), tmp_path / "cache")
        with pytest.raises(dp.DicomprepError, match="has to know the AE title DICOMPREP"):
            cached(DIMSE_URL, tmp_path / "cache")
        monkeypatch.setenv("DICOMWEB_USER", "ann")
        monkeypatch.setenv("DICOMWEB_PASSWORD", "secret")
        for number, (url, options) in enumerate(WAYS):
            cache = cached(url, tmp_path / str(number), dp.Recipe(32), storage_options=options)
            assert_equal(cache, local)
        with pytest.raises(dp.DicomprepError, match="never connected to us.*port 11113"):
            cached(DIMSE_URL, tmp_path / "elsewhere", storage_options=BY_MOVE | {"move_port": 11113})
        (cache.path / "planes-00000.npy").unlink()
        with pytest.raises(dp.DicomprepError, match="has to know the AE title DICOMPREP"):
            dp.verify(cache.path, repair=True)
        assert len(dp.verify(cache.path, repair=True, storage_options=BY_GET).repaired) == len(local)
        assert_masks_come_back(dp.Cache(cache.path), DIMSE_URL, BY_MOVE)
        assert_masks_come_back(dp.Cache(tmp_path / "0"), WEB_URL, {})


@pytest.mark.parametrize("options", [BY_GET, BY_MOVE])
def test_from_dcmqrscp_as_from_a_folder(tmp_path, options):
    files = files_in("explicit", "jpeg-lossless")
    local = from_a_folder(files, tmp_path)
    with dcmqrscp(tmp_path / "archive", files, "--prefer-lossless", "--propose-lossless"):
        cache = cached(DIMSE_URL, tmp_path / "cache", dp.Recipe(32), storage_options=options)
        assert_equal(cache, local)
        assert_masks_come_back(cache, DIMSE_URL, options)
        with pytest.raises(dp.DicomprepError, match="AE title OTHER, which ends the URL"):
            cached(DIMSE_URL.replace("ARCHIVE", "OTHER"), tmp_path / "other", storage_options=options)


@pytest.mark.parametrize("same", [{}, {"StudyDate": "20240101"}])
def test_30_studies_behind_a_limit_of_10(tmp_path, same):
    files = [data for study in range(30) for data in series(study, 1, **same)]
    with orthanc(tmp_path / "orthanc", files, LimitFindResults=10):
        assert len(requests.get(f"{ADDRESS}/dicom-web/studies").json()) < 30
        for number, (url, options) in enumerate(WAYS[:2]):
            assert len(cached(url, tmp_path / str(number), storage_options=options)) == 30


def test_an_odd_patient_id_and_a_deleted_instance(tmp_path):
    files = series(1, 2, PatientID="A/7 x&y") + series(2, 1, PatientID="A-7-x-y")
    with orthanc(tmp_path / "orthanc", files):
        for expected in (["1.1.1.0", "1.1.1.1"], ["1.1.1.1", "1.1.1.2"]):
            for number, (url, options) in enumerate(WAYS):
                cache = cached(url, tmp_path / str(number), where="PatientID=A/7 x&y", storage_options=options)
                assert cached_uids(cache) == expected
            for found in requests.post(f"{ADDRESS}/tools/lookup", "1.1.1.0").json():
                requests.delete(ADDRESS + found["Path"]).raise_for_status()
            upload(series(1, 1, first=2, PatientID="A/7 x&y"))
