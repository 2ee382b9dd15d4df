import numpy as np
import pytest

import dicomprep as dp
from tests.builders import AXIAL, cached, column, ct_slice, dicom, item
from tests.common import noise, write


def stacks_of(tmp_path, files):
    for number, data in enumerate(files):
        write(tmp_path / "in" / f"folder{number % 2}" / f"{number:02d}", data)
    cache = cached(tmp_path / "in", tmp_path / "out")
    numbers = [int(path[-2:]) for path in column(cache, "path")]
    return cache.stacks(), [[numbers[row] for row in stack.rows] for stack in cache.stacks()]


def test_position_beats_names_and_instance_numbers(tmp_path):
    files = [ct_slice(noise(n), z, InstanceNumber=n) for n, z in enumerate([9, 4, 2, 0])]
    (stack,), order = stacks_of(tmp_path, files)
    assert order == [[3, 2, 1, 0]]
    assert (stack.series_uid, stack.gaps, stack.spacing, stack.even, stack.tilt) == ("1.2.3", (2, 2, 5), 2, False, 0)


def test_the_normal_may_point_down_and_the_gantry_may_tilt(tmp_path):
    place = {"ImageOrientationPatient": [-1, 0, 0, 0, 1, 0]}
    files = [ct_slice(noise(n), 0, ImagePositionPatient=[0, n, n], **place) for n in range(3)]
    (stack,), order = stacks_of(tmp_path, files)
    assert (order, stack.tilt) == ([[2, 1, 0]], pytest.approx(45))


def test_without_positions_instance_numbers_decide(tmp_path):
    files = [dicom(noise(n), SeriesInstanceUID="1", InstanceNumber=i) for n, i in enumerate([10, 2, 7])]
    assert stacks_of(tmp_path, files)[1] == [[1, 2, 0]]


@pytest.mark.parametrize("keyword", ["EchoNumbers", "EchoTime", "TemporalPositionIdentifier", "InstanceNumber"])
def test_two_echoes_or_time_points_at_ten_positions(tmp_path, keyword):
    files = [ct_slice(noise(n), n // 2, **{keyword: n % 2 + 1}) for n in range(20)]
    assert stacks_of(tmp_path, files)[1] == [list(range(0, 20, 2)), list(range(1, 20, 2))]


def test_a_three_plane_localiser_in_one_file(tmp_path):
    groups = [
        item(
            PlaneOrientationSequence=[item(ImageOrientationPatient=orientation)],
            PlanePositionSequence=[item(ImagePositionPatient=[at, at, at])],
        )
        for at in (0, 5)
        for orientation in (AXIAL, [0, 1, 0, 0, 0, -1], [1, 0, 0, 0, 0, -1])
    ]
    stacks, _ = stacks_of(tmp_path, [dicom(noise(0, (6, 8, 8)), PerFrameFunctionalGroupsSequence=groups)])
    assert [stack.rows for stack in stacks] == [[0, 3], [4, 1], [2, 5]]


def test_neighbours_repeat_at_the_ends_and_stay_in_their_stack(hu):
    assert hu.neighbours([0, 2, 3, 4, 6]).tolist() == [[0, 0, 1], [1, 2, 3], [2, 3, 3], [5, 4, 4], [6, 6, 5]]
    assert np.array_equal(hu.volume(hu.stacks()[1]), hu[[6, 5, 4]])
    assert dp.View(5, (0, 0, 4, 4)).step(hu, 9) == dp.View(4, (0, 0, 4, 4))


def test_acquisitions_whose_instance_numbers_restart(tmp_path):
    acquisitions = [1, 2, 2, 1, 1, 2]
    files = [ct_slice(noise(n), n // 2, InstanceNumber=n // 2, AcquisitionNumber=a) for n, a in enumerate(acquisitions)]
    assert stacks_of(tmp_path, files)[1] == [[0, 3, 4], [1, 2, 5]]


def test_a_missing_slice_is_not_borrowed_from_the_next_volume(tmp_path):
    files = [ct_slice(noise(n), z, InstanceNumber=n) for n, z in enumerate([0, 1, 3, 0, 1, 2, 3])]
    stacks, order = stacks_of(tmp_path, files)
    assert (order, [stack.even for stack in stacks]) == ([[0, 1, 2], [3, 4, 5, 6]], [False, True])


def test_patients_never_share_a_stack_and_a_wavering_echo_time_splits_none(tmp_path):
    files = [ct_slice(noise(n), n, PatientID=str(n % 2), EchoTime=100 + n / 10) for n in range(4)]
    assert stacks_of(tmp_path, files)[1] == [[0, 2], [1, 3]]
