import base64
import random
import signal
import ssl
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import trustme

import dicomprep as dp
from dicomprep.sources.base import Access, SourceFile
from dicomprep.sources.dicomweb.client import Client, Interrupted, parts_of
from dicomprep.sources.dicomweb.qido import Search
from tests.builders import cached, column, reasons, tree
from tests.common import cli, write
from tests.pacs.server import series, serving

SECRET = "sw0rdf1sh"
BASIC = "Basic " + base64.b64encode(f"ann:{SECRET}".encode()).decode()


def uids(cache):
    return sorted(np.array(column(cache, "sop_uid"))[cache.rows].tolist())


def found(server):
    return [own.uids[1] for own in Search(Client(server.url, Access()), False).series([])]


@pytest.mark.parametrize("settings", [{}, {"window": "percentile", "scope": "series"}])
def test_planes_and_columns_equal_those_from_a_folder(pacs, tmp_path, monkeypatch, settings):
    for values, data in pacs.files.values():
        write(tmp_path / "in/{StudyInstanceUID}/{SeriesInstanceUID}/{SOPInstanceUID}.dcm".format(**values), data)
    local = cached(tmp_path / "in", tmp_path / "local", dp.Recipe(16, **settings))
    monkeypatch.delattr(SourceFile, "spooled")  # the only way to the disk
    cache = cached(pacs.url, tmp_path / "cache", dp.Recipe(16, **settings))
    assert len(cache) == 9 and np.array_equal(cache[:], local[:])
    assert cache.index.equals(local.index)
    downloads = [headers["Accept"] for path, headers in pacs.requests if "?" not in path]
    assert downloads and all("transfer-syntax=*" in accept for accept in downloads)
    assert not any(b"DICM" in data for data in tree(tmp_path / "cache").values())


def test_a_second_run_fetches_only_what_is_new(pacs, tmp_path):
    cached(pacs.url, tmp_path / "cache")
    pacs.sent.clear()
    assert len(cached(pacs.url, tmp_path / "cache")) == 9 and pacs.sent == []
    pacs.add(series(2, 1, first=3) + series(4, 2))
    assert len(cached(pacs.url, tmp_path / "cache")) == 12
    assert sorted(pacs.sent) == ["1.2.1.3", "1.4.1.0", "1.4.1.1"]


def test_a_study_that_the_pacs_moves_to_another_patient_follows(pacs, tmp_path):
    cached(pacs.url, tmp_path / "cache")
    pacs.add(series(2, PatientID="P003"))
    cache = cached(pacs.url, tmp_path / "cache")
    assert sorted(np.array(column(cache, "patient_id"))[cache.rows]) == ["P001"] * 3 + ["P003"] * 6


def test_an_erased_patient_does_not_come_back(pacs, tmp_path):
    dp.erase(cached(pacs.url, tmp_path / "cache"), patients=["P002"])
    for _ in range(2):
        assert not any(b"1.2/" in data or b"P002" in data for data in tree(tmp_path / "cache").values())
        cache = cached(pacs.url, tmp_path / "cache")
        assert len(cache.rows) == 6 and not any(path.startswith("1.2/") for path in reasons(cache))


def test_a_killed_run_resumes(pacs, tmp_path):
    reached, killed = threading.Event(), threading.Event()
    pacs.fault = lambda own: own.is_download and "1.3.1" in own.path and (reached.set() or killed.wait(60))
    command = [sys.executable, "-m", "dicomprep", "ingest", pacs.url, "-o", tmp_path / "cache", "--size", "16"]
    with subprocess.Popen(command) as run:
        assert reached.wait(60)
        run.send_signal(signal.SIGKILL)
    killed.set()
    pacs.fault = lambda own: False
    assert uids(cached(pacs.url, tmp_path / "cache")) == sorted(pacs.files)


@pytest.mark.parametrize("ignored", [(), ("Modality", "StudyDate", "PatientID")])
def test_filters_go_to_the_server_and_are_applied_again(pacs, tmp_path, ignored):
    pacs.add(series(2, number=2, Modality="MR") + series(2, number=3, SliceThickness=5))
    pacs.ignored = ignored
    cache = cached(pacs.url, tmp_path / "cache", modality="CT", where=["StudyDate=2002", "SliceThickness!=5"])
    assert uids(cache) == ["1.2.1.0", "1.2.1.1", "1.2.1.2"]
    assert any("Modality=CT" in path and "StudyDate=20020101-20021231" in path for path, _ in pacs.requests)
    assert {uid[:5] for uid in pacs.sent} == {"1.2.1", "1.2.3"}


def test_a_url_may_name_a_study_a_series_or_an_instance(pacs, tmp_path):
    assert len(cached(f"{pacs.url}/studies/1.1", tmp_path / "cache")) == 3
    assert len(cached(f"{pacs.url}/studies/1.2/series/1.2.1", tmp_path / "cache")) == 6
    one = f"{pacs.url}/studies/1.3/series/1.3.1/instances/1.3.1.2"
    assert np.array_equal(cached(one, tmp_path / "cache")[6], dp.preprocess(one, dp.Recipe(16))[0])
    assert len(cached(pacs.url, tmp_path / "cache")) == 9


@pytest.mark.parametrize("seed", range(6))
def test_a_search_finds_all_that_a_server_cuts_off_in_silence(seed):
    rng = random.Random(seed)
    days = [["20240101"], ["20240101", "20240102", "19991231"], ["20240101", "20250101", ""]][seed % 3]
    files = [
        data
        for study in range(24)
        for number in range(rng.randint(1, 2))
        for data in series(study, 1, number, PatientID=f"{study * 7}", StudyDate=days[study * len(days) // 24])
    ]
    with serving(files) as server:
        server.cut, server.page = rng.randint(5, 9), rng.choice([None, 4])
        assert sorted(found(server)) == sorted(values["SeriesInstanceUID"] for values, _ in server.files.values())


def test_a_cut_that_no_query_gets_round_is_an_error(tmp_path):
    with serving([data for number in range(8) for data in series(1, 1, number)]) as server:
        server.cut = 5
        with pytest.raises(dp.DicomprepError, match="seems to cut its answers at 5"):
            cached(server.url, tmp_path / "cache")


def test_narrower_queries_that_find_nothing_prove_nothing():
    with serving([data for study in range(40) for data in series(study, 1, StudyDate="20240101")]) as server:
        server.cut = 30
        server.fault = lambda own: "*" in own.path and own.answer(204)
        with pytest.raises(dp.DicomprepError, match="seems to cut"):
            found(server)


ENDINGS = {
    "a dropped connection": lambda own: own.send_files(own.files[:2], b"--b\r\n", length=10**6),
    "no closing delimiter": lambda own: own.send_files(own.files[:2], b""),
    "a file too few": lambda own: own.send_files(own.files[:2]),
    "an error": lambda own: own.answer(500),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_series_that_ends_early_is_tried_again_and_then_fails_whole(pacs, tmp_path, ending):
    left = [2]

    def fault(own):
        if own.is_download and "1.2.1" in own.path and left[0]:
            left[0] -= 1
            return ENDINGS[ending](own)

    pacs.fault = fault
    assert uids(cached(pacs.url, tmp_path / "patient")) == sorted(pacs.files)
    left[0] = 100
    report = dp.ingest(pacs.url, tmp_path / "cache", dp.Recipe(16), workers=1, progress=False)
    cache = dp.Cache(tmp_path / "cache")
    assert report.failed and "1.2/1.2.1" in reasons(cache)
    assert uids(cache) == sorted(uid for uid in pacs.files if not uid.startswith("1.2."))
    left[0] = 0
    cache = cached(pacs.url, tmp_path / "cache")
    assert uids(cache) == sorted(pacs.files) and len(cache) == 9 and not reasons(cache)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_gets_the_pause_that_it_asks_for(pacs, monkeypatch, status):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    pacs.fault = lambda own: len(pacs.requests) == 1 and own.answer(status, Retry_After=30)
    assert len(found(pacs)) == 3 and 29 < pauses[1] <= 30
    pacs.fault = lambda own: own.answer(status, Retry_After=86400)
    with pytest.raises(dp.DicomprepError, match="asks for a pause of over 600 s"):
        found(pacs)


def test_few_downloads_are_under_way_at_once(tmp_path):
    under_way, most = set(), []

    def count(own):
        under_way.add(own)
        most.append(len(under_way))
        time.sleep(0.02 * own.is_download)
        under_way.remove(own)

    with serving([data for study in range(12) for data in series(study, 1)]) as server:
        server.fault = count
        assert len(cached(server.url, tmp_path / "cache", workers=2)) == 12
    assert max(most) <= 3


@pytest.mark.parametrize("way", ["token", "variables", "netrc", "url"])
def test_secrets_reach_the_server_and_nothing_else(pacs, tmp_path, monkeypatch, way):
    right = f"Bearer {SECRET}" if way == "token" else BASIC
    pacs.fault = lambda own: own.headers["Authorization"] != right and own.answer(401)
    with pytest.raises(dp.DicomprepError, match="refuses the credentials.*401"):
        cached(pacs.url, tmp_path / "cache")
    settings = {"token": {"TOKEN": SECRET}, "variables": {"USER": "ann", "PASSWORD": SECRET}}
    for name, value in settings.get(way, {}).items():
        monkeypatch.setenv(f"DICOMWEB_{name}", value)
    if way == "netrc":
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login ann password {SECRET}")
    url = pacs.url.replace("//", f"//ann:{SECRET}@") if way == "url" else pacs.url
    assert len(cached(url, tmp_path / "cache")) == 9
    assert len(cached(url, tmp_path / "twice", dp.Recipe(16, window="percentile", scope="series"))) == 9
    assert not any(SECRET.encode() in data for data in tree(tmp_path / "cache").values())
    right = "another"
    with pytest.raises(dp.DicomprepError) as error:
        cached(url, tmp_path / "cache")
    assert SECRET not in str(error.value) and len(dp.Cache(tmp_path / "cache").rows) == 9


def test_a_redirect_to_another_server_leaves_the_token_behind(pacs, monkeypatch):
    monkeypatch.setenv("DICOMWEB_TOKEN", SECRET)
    with serving() as first:
        first.fault = lambda own: own.answer(307, Location=f"http://127.0.0.1:{pacs.server_port}{own.path}")
        assert len(found(first)) == 3
    assert {headers["Authorization"] for _, headers in first.requests} == {f"Bearer {SECRET}"}
    assert {headers["Authorization"] for _, headers in pacs.requests} == {None}


def test_a_private_authority(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with serving(series(1), context) as server:
        with pytest.raises(dp.DicomprepError, match="isn't trusted.*DICOMWEB_CA"):
            found(server)
        monkeypatch.setenv("DICOMWEB_CA", str(tmp_path / "ca.pem"))
        assert len(cached(server.url, tmp_path / "cache")) == 3


def test_a_proxy(pacs, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{pacs.server_port}")
    with serving() as behind:
        assert len(cached(behind.url, tmp_path / "cache")) == 9 and not behind.requests


def test_what_is_no_pacs_gets_a_clear_error(pacs, tmp_path):
    with serving() as gone:
        pass
    result = cli("ingest", gone.url, "-o", tmp_path / "cache")
    assert result.returncode and "Can't reach" in result.stderr
    with pytest.raises(dp.DicomprepError, match="404.*path"):
        cached(pacs.url + "s", tmp_path / "cache")
    for body in (b"<html>Log in</html>", {"hello": 1}, [{"hello": 1}]):
        pacs.fault = lambda own, body=body: own.answer(200, body)
        with pytest.raises(dp.DicomprepError, match="doesn't answer a search as DICOMweb does"):
            cached(pacs.url, tmp_path / "cache")


@pytest.mark.parametrize("seed", range(20))
def test_parts_come_whole_however_the_bytes_arrive(seed):
    rng = random.Random(seed)
    bodies = [bytes(rng.choices(b"\r\n-xy", k=rng.randrange(60))) for _ in range(rng.randint(1, 4))]
    message = b"".join(b"--xyz\r\nA: b\r\n\r\n%b\r\n" % body for body in bodies) + b"--xyz--"
    step = rng.randint(1, 30)
    blocks = [message[start : start + step] for start in range(0, len(message), step)]
    assert list(parts_of(blocks, b"xyz", 1000)) == bodies
    with pytest.raises(Interrupted):
        list(parts_of([message[: rng.randrange(len(message))]], b"xyz", 1000))
