"""The short way through a series must give what the long way gives."""

import random

import numpy as np
import psutil
import pytest
from pydicom import DataElement, config

import dicomprep as dp
from dicomprep.limits import Limits
from dicomprep.pipeline.selection import Selection
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.pipeline.workers.shortcut import Shortcut
from dicomprep.pipeline.workers.tasks import Tasks
from dicomprep.pipeline.workers.worker import run_batch
from dicomprep.pixels.curves import Ramp
from dicomprep.sources.items import Item
from tests.builders import AXIAL, CORPUS, ct_slice, dicom, item, needs_corpus, pack
from tests.common import noise, write

STEADY = {
    "BitsStored": [16, 16, 12, 99],
    "PixelRepresentation": [0, 0, 1],
    "NumberOfFrames": [..., ..., 1, 2],
    "RescaleSlope": [..., 2, 2, 0],
    "WindowCenter": [..., 1000, 1001],
    "WindowWidth": [500, 500, ...],
    "PixelPaddingValue": [..., ("US", 7)],
    "PhotometricInterpretation": ["MONOCHROME2", "MONOCHROME1"],
    "PixelSpacing": [..., [1, 2], [2, 1]],
    "ImageOrientationPatient": [AXIAL, [-1, 0, 0, 0, 1, 0], ...],
    "ImageType": [..., ["ORIGINAL", "PRIMARY", "LOCALIZER"]],
    "Modality": ["CT", "CT", "MR"],
    "PatientID": ["a", "b", ...],
    "SeriesDate": [..., "20240301"],
    "AcquisitionDate": [..., "20240301", "20240302", "20240131"],
    "ContentDate": [..., "20240229"],
    "SliceLocation": [..., 1, 2],
    "DetectorVector": [..., ..., ("LO", "x")],
    "DetectorInformationSequence": [..., ..., ..., [item(ImagePositionPatient=[4, 5, 6])]],
}
#: The first of each is the usual one.
OWN = {
    "SOPInstanceUID": ["1.2.3", "1.2.34", "1.2.3456789", "", ...],
    "InstanceNumber": ["7", "-12", " +3", "1.5", "1\\2", "x", "9" * 20, "", ...],
    "AcquisitionNumber": ["1", "2", ("US", 12337), ...],
    "ImagePositionPatient": ["1\\-2.5\\3e1", "0\\0\\0.125", "1,5\\2\\3", "1\\2", "nan\\0\\0", "1\\2\\3\\", "  ", ...],
    "AcquisitionTime": ["101500.25", "000000", "10:15", "noon", "é", ...],
    "AcquisitionDateTime": [..., "20240302101500", "2024"],
    "ContentTime": ["235959.999999", ...],
}


def as_written(keyword, value):
    """An element with this very text, valid or not."""
    if not isinstance(value, str):
        return value
    vr = "UI" if keyword == "SOPInstanceUID" else "LO"
    return DataElement(keyword, vr, value, validation_mode=config.IGNORE)


def file_of(pixels, syntax, steady, own):
    data = dicom(pixels, syntax, **steady, **{keyword: as_written(keyword, value) for keyword, value in own.items()})
    vrs = {b" \0\x13\0": b"IS", b" \0\x12\0": b"IS", b" \0\x32\0": b"DS", b"\x08\0\x2a\0": b"DT"}
    for tag, vr in (vrs | {b"\x08\0\x32\0": b"TM", b"\x08\0\x33\0": b"TM"}).items():
        data = data.replace(tag + b"LO", tag + vr, 1)
    return data


class Ways:
    """Converts each file in both ways, and counts those that took the short one. With a `folder`, from the disk."""

    def __init__(self, job, folder=None):
        self.shortcut = Shortcut(Tasks(job))
        self.folder = folder
        self.taken = 0

    def compare(self, data, **settings):
        """The outcome and the planes, if the short way took the file."""
        where = {"url": str(write(self.folder / "a", data))} if self.folder else {"data": data}
        given = Item(0, "a", len(data), **where, **settings)
        short, long = [], []
        (outcome,) = self.shortcut.convert(
            [given], lambda plane: short.append((plane.shape, plane.tobytes())), lambda item: None
        )
        given.data = where.get("data")
        if outcome:
            self.taken += 1
            assert outcome == self.shortcut.tasks.convert(
                given, lambda plane: long.append((plane.shape, plane.tobytes()))
            )
            assert short == long
        return outcome, short


@pytest.fixture(params=["in memory", "on disk"])
def folder(request, tmp_path):
    return tmp_path if request.param == "on disk" else None


JOBS = {
    "default": Job(dp.Recipe(12)),
    "turned": Job(dp.Recipe((12, 16), dtype="uint16", orient=True), tags=("SliceLocation",)),
    "trimmed": Job(dp.Recipe(12, trim=True, flip="left", window="percentile")),
    "filtered": Job(dp.Recipe(12, window="hu"), selection=Selection.parse(where="PatientID!=b", localizers=False)),
}


@pytest.mark.parametrize("syntax", ["explicit", "implicit"])
@pytest.mark.parametrize("name", JOBS)
def test_both_ways_agree_on_slices_that_change_one_element_at_a_time(name, syntax, folder, monkeypatch):
    monkeypatch.setattr("dicomprep.pipeline.workers.shortcut._PATIENCE", 1000)
    rng = random.Random(name + syntax)
    ways = Ways(JOBS[name], folder)
    usual = {keyword: values[0] for keyword, values in STEADY.items()}
    steady = usual
    for number in range(240):
        if number % 4 == 0:
            keyword = rng.choice(list(STEADY))
            steady = (steady if number % 24 else usual) | {keyword: rng.choice(STEADY[keyword])}
        own = {keyword: rng.choice(values) if rng.random() < 0.25 else values[0] for keyword, values in OWN.items()}
        ways.compare(file_of(noise(number), syntax, steady, own))
    assert 40 < ways.taken < 220


def test_a_slice_of_the_short_way_has_the_values_of_its_own_header():
    ways = Ways(Job(dp.Recipe(2, window=(1000.5, 2001))))
    for z, time in enumerate(["235959", "000001.5"]):
        dates = {"SeriesDate": "20240229", "AcquisitionDate": "20240301", "AcquisitionTime": time}
        data = ct_slice([[0, 400], [1200, 2000]], z, SOPInstanceUID=f"1.{z}", InstanceNumber=9 - z, **dates)
        outcome, planes = ways.compare(data)
    assert ways.taken == 2
    own = {"sop_uid": "1.1", "instance_number": 8, "position": [0, 0, 1], "acquired": 86401.5, "flags": []}
    assert own.items() <= outcome.records[0].items()
    assert planes == [((2, 2), bytes([0, 51, 153, 255]))]


def test_the_date_that_anonymisers_write_costs_no_image():
    """PS3.5 6.2 allows the leap second 60, which lies past the last day that Python has."""
    ways = Ways(Job(dp.Recipe(2)))
    outcome, _ = ways.compare(ct_slice(noise(1), 1, SeriesDate="99991231", AcquisitionTime="235960"))
    assert outcome.records[0]["acquired"] == 24 * 3600


def like_a_jpeg(pixels):
    pixels.view(np.uint8).flat[:3] = 0xFF, 0xD8, 0xFF
    return pixels


ODD_ONES = {
    "cut short": lambda: ct_slice(noise(1), 1)[:-2],
    "longer pixel data": lambda: ct_slice(noise(1), 1, PixelData=("OW", bytes(2 * 24 * 20 * 2))),
    "begins like a stream": lambda: ct_slice(like_a_jpeg(noise(1)), 1),
    "long header": lambda: ct_slice(noise(1), 1, ImageComments="x" * 2000),
    "no prefix": lambda: ct_slice(noise(1), 1).replace(b"DICM", b"DICN"),
    "pixels on an odd address": lambda: ct_slice(noise(1), 1, StudyID="ab").replace(b"SH\2\0ab", b"SH\1\0a"),
    "another shape": lambda: ct_slice(noise(1, (20, 24)), 1, BitsStored=99),
}


@pytest.mark.parametrize("name", ODD_ONES)
def test_an_odd_file_among_plain_ones_goes_the_long_way(name, folder):
    ways = Ways(Job(dp.Recipe(12), Limits(header_bytes=1500)), folder)
    for data in (ct_slice(noise(0), 0), ct_slice(noise(3), 3), ODD_ONES[name](), ct_slice(noise(2), 2)):
        ways.compare(data)
    assert ways.taken == 3


def test_the_range_of_a_stack_is_used_on_the_short_way():
    ways = Ways(Job(dp.Recipe(2, window="minmax", scope="series")))
    for z in range(2):
        _, planes = ways.compare(ct_slice([[0, 100], [200, 300]], z), ranges={0: Ramp(0, 500)})
    assert ways.taken == 2
    assert planes == [((2, 2), bytes([0, 51, 102, 153]))]


def test_templates_are_seldom_made_where_each_file_differs_and_again_for_the_next_series():
    ways = Ways(Job(dp.Recipe(4)))
    for number in range(200):
        ways.compare(ct_slice(noise(0, (4, 4)), 0, PatientID=str(number)))
    assert ways.taken < 20
    ways.taken = 0
    for _ in range(100):
        ways.compare(ct_slice(noise(0, (4, 4)), 0))
    assert ways.taken > 100 - 64


def test_a_batch_keeps_its_order_and_its_slots_whichever_way_each_file_goes(tmp_path):
    """Slice n is n bright. Some are compressed, some fail only when their record is made, and one has grown."""
    items = []
    for n in range(80):
        steady = {"WindowCenter": 128, "WindowWidth": 256}
        own = {"SOPInstanceUID": f"1.{n}", "InstanceNumber": "x" if n % 9 == 4 else str(n)}
        data = file_of(np.full((2, 2), n, np.uint16), "rle" if n in (40, 41) else "explicit", steady, own)
        items.append(Item(0, "a", len(data) - 2 * (n == 50), url=str(write(tmp_path / f"{n}.dcm", data))))
    outcomes = run_batch(Shortcut(Tasks(Job(dp.Recipe(2), staging=tmp_path))), "convert", items, 60)
    records = [record for outcome in outcomes for record in outcome.records]
    planes = np.load(tmp_path / outcomes[0].staged.file)
    assert [record["sop_uid"] for record in records] == [f"1.{n}" for n in range(80)]
    assert [planes[record["slot"], 0, 0] for record in records] == list(range(80))
    assert [n for n, record in enumerate(records) if "repaired" in record["flags"]] == list(range(4, 80, 9))


@pytest.mark.parametrize("mapped", [False, True])
def test_large_files_take_the_short_way_though_each_has_its_own_header(tmp_path, mapped):
    items = []
    for n in range(12):
        data = dicom(np.full((800, 700), 100, np.uint16), PatientID=str(n), WindowCenter=128 + n, WindowWidth=256)
        items.append(Item(0, "a", len(data), url=str(write(tmp_path / f"{n}.dcm", data))))
    tasks = Tasks(Job(dp.Recipe(4, "stretch"), mapped=mapped))
    planes = []
    outcomes = list(Shortcut(tasks).convert(items, planes.append, lambda item: None))
    assert [plane[0, 0] for plane in planes] == [100 - n for n in range(12)]
    assert outcomes == [tasks.convert(item, lambda plane: None) for item in items]


@pytest.mark.parametrize("shape", [(800, 700), (8, 7)], ids=["mapped", "peeked"])
def test_a_file_that_changes_between_the_steps_goes_the_long_way(tmp_path, shape):
    old, new = (ct_slice(noise(z, shape), z, SOPInstanceUID=f"1.{z}") for z in (1, 3))
    path = write(tmp_path / "a.dcm", old)

    def items():
        yield Item(0, "first", len(old), data=old)
        yield Item(0, "a", len(old), url=str(path))
        with open(path, "r+b") as file:
            file.write(new)

    tasks = Tasks(Job(dp.Recipe(4), mapped=True))
    _, outcome = Shortcut(tasks).convert(items(), id, lambda item: tasks.convert(item, id))
    assert (outcome.records[0]["sop_uid"], outcome.records[0]["position"]) == ("1.3", [0, 0, 3])


def test_slices_of_other_sizes_and_with_trailing_bytes_stay_on_the_short_way(folder):
    """A small plane follows a large one into the same memory, and its border must be black."""
    ways = Ways(Job(dp.Recipe(12)), folder)
    padding = b"\xfc\xff\xfc\xffOB\0\0\4\0\0\0abcd"  # PS3.10 7.2
    for z, shape in enumerate([(30, 30), (30, 30), (4, 30), (4, 30), (40, 40), (40, 40)]):
        ways.compare(ct_slice(noise(z, shape), z) + padding * (z % 2))
    assert ways.taken == 6


def test_no_file_stays_open_after_a_batch_whose_disk_is_full(tmp_path):
    def full(plane):
        raise OSError("full")

    data = ct_slice(noise(0), 0)
    items = [Item(0, "a", len(data), url=str(write(tmp_path / f"{n}.dcm", data))) for n in range(5)]
    shortcut = Shortcut(Tasks(Job(dp.Recipe(4))))
    with pytest.raises(OSError, match="full"):
        list(shortcut.convert(items, full, None))
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]


def test_a_first_slice_that_is_cut_short_does_not_slow_the_others():
    ways = Ways(Job(dp.Recipe(4)))
    for data in [ct_slice(noise(0), 0)[:-10], *(ct_slice(noise(z), z) for z in range(5))]:
        ways.compare(data)
    assert ways.taken == 5


def test_a_series_without_uids_is_not_drawn_twice():
    ways = Ways(Job(dp.Recipe(4)))
    assert [ways.compare(ct_slice(noise(z), z, SOPInstanceUID=...)) for z in range(5)] == [(None, [])] * 5


def test_a_member_that_grew_after_it_was_listed_is_read_whole(tmp_path):
    path = write(tmp_path / "a.zip", pack("zip", {"a": ct_slice(noise(0, (40, 40)), 0)}))
    shortcut = Shortcut(Tasks(Job(dp.Recipe(4), staging=tmp_path)))
    (outcome,) = run_batch(shortcut, "convert", [Item(0, "a.zip/a", 1000, url=str(path), member=0)], 60)
    assert outcome.records[0]["source_height"] == 40


@needs_corpus
def test_both_ways_agree_on_real_series():
    ways = Ways(Job(dp.Recipe(64)))
    for path in sorted((CORPUS / "series").rglob("*")):
        if path.is_file():
            ways.compare(path.read_bytes())
    assert ways.taken > 50
