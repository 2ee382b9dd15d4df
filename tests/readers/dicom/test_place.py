"""Files of several frames that state one position."""

import numpy as np
import pytest

from tests.builders import cached, column, ct_slice, item
from tests.common import noise, write

CORONAL = [1, 0, 0, 0, 0, -1]  # whose normal is +y
SHARED_PLACE = [item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, 5])])]
#: A file's elements, and the step from each of its frames to the next.
FILES = [
    ({"SpacingBetweenSlices": 0.3, "SliceThickness": 1}, [0, 0, 0.3]),
    ({"SpacingBetweenSlices": -0.3}, [0, 0, -0.3]),
    ({"SliceThickness": 0.2}, [0, 0, 0.2]),
    ({"SpacingBetweenSlices": 2, "Modality": "MR", "ImageOrientationPatient": CORONAL}, [0, 2, 0]),
    ({"SliceLocationVector": [5, 3, 1], "Modality": "OT"}, [0, 0, -2]),
    ({"SharedFunctionalGroupsSequence": SHARED_PLACE, "SpacingBetweenSlices": 2}, [0, 0, 0]),
    ({"SliceThickness": 8, "Modality": "MR"}, [0, 0, 0]),
    ({"SpacingBetweenSlices": 8, "FrameTime": 40}, [0, 0, 0]),
    ({"SpacingBetweenSlices": 8, "Modality": "MR", "CardiacNumberOfImages": 3}, [0, 0, 0]),
]


def test_slices_follow_the_normal_and_clips_stay_in_place(tmp_path):
    for number, (elements, _) in enumerate(FILES):
        write(tmp_path / f"in/{number}.dcm", ct_slice(noise(number, (3, 8, 8)), 5, **elements))
    cache = cached(tmp_path / "in", tmp_path / "cache")
    steps = np.array([step for _, step in FILES])
    expected = [0, 0, 5] + steps[:, None] * np.arange(3)[:, None]
    assert np.array(column(cache, "position")) == pytest.approx(expected.reshape(-1, 3))
    assert ["repaired" in flags for flags in column(cache, "flags")] == steps.any(axis=1).repeat(3).tolist()
