"""Tests that test_orthanc.py runs in a network of their own."""

import numpy as np
import pytest
import requests

import dicomprep as dp
from tests.builders import SAMPLES, cached, column
from tests.common import ROOT
from tests.pacs.orthanc import ADDRESS, URL, running, upload
from tests.pacs.server import series
from tests.test_docs import run_page


def test_the_guide(tmp_path, monkeypatch, request):
    with running(tmp_path / "orthanc"):
        run_page(ROOT / "docs/pacs.md", tmp_path, monkeypatch, request)
        reports = requests.get(f"{ADDRESS}/dicom-web/instances", {"Modality": "SR"}).json()
    studies = column(dp.Cache(tmp_path / "cache"), "study_uid")
    assert len(reports) == 16 and sorted(report["0020000D"]["Value"][0] for report in reports) == sorted(studies)


def test_planes_and_columns_equal_those_from_a_folder_and_masks_come_back(tmp_path, monkeypatch):
    local = cached(SAMPLES, tmp_path / "local", dp.Recipe(32))
    with running(tmp_path / "orthanc", AuthenticationEnabled=True, RegisteredUsers={"ann": "secret"}):
        upload(path.read_bytes() for path in SAMPLES.rglob("*.dcm"))
        with pytest.raises(dp.DicomprepError, match="refuses the credentials"):
            cached(URL.replace("//", "//ann:wrong@"), tmp_path / "cache")
        monkeypatch.setenv("DICOMWEB_USER", "ann")
        monkeypatch.setenv("DICOMWEB_PASSWORD", "secret")
        cache = cached(URL, tmp_path / "cache", dp.Recipe(32))
        rows = [column(cache, "sop_uid").index(uid) for uid in column(local, "sop_uid")]
        assert len(cache) == 28 and np.array_equal(cache[rows], local[:])
        own = ["row", "path", "shard", "slot"]
        assert cache.index.take(rows).drop_columns(own).equals(local.index.drop_columns(own))
        rows = cache.stacks()[0].rows
        masks = np.zeros((len(rows), 1, 32, 32), bool)
        masks[2:5, :, 8:16, 4:20] = True
        dp.export_masks(cache, rows, masks, URL, names=["box"])
        assert np.array_equal(dp.join_masks(cache, URL).take(rows), masks)


@pytest.mark.parametrize("same", [{}, {"StudyDate": "20240101"}])
def test_130_studies_behind_a_limit_of_50(tmp_path, same):
    with running(tmp_path / "orthanc", LimitFindResults=50):
        upload(data for study in range(130) for data in series(study, 1, **same))
        assert len(requests.get(f"{ADDRESS}/dicom-web/studies").json()) < 130
        assert len(cached(URL, tmp_path / "cache")) == 130


def test_a_patient_id_that_a_url_must_escape(tmp_path):
    with running(tmp_path / "orthanc"):
        upload(series(1, 1, PatientID="A/7 x&y") + series(2, 1, PatientID="A-7-x-y"))
        assert column(cached(URL, tmp_path / "cache", where="PatientID=A/7 x&y"), "sop_uid") == ["1.1.1.0"]
