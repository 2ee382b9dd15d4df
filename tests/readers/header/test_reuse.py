import random

import pytest

import dicomprep as dp
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.pipeline.workers.tasks import Tasks
from dicomprep.sources.items import Item
from tests.builders import dicom, item
from tests.common import noise

LUTS = [item(LUTDescriptor=("US", [2, 2000, 16]), LUTData=("US", [0, top])) for top in (30000, 60000)]
CHOICES = {
    "BitsStored": [16, 12, 99],
    "RescaleSlope": [..., 2, 0],
    "WindowCenter": [..., 1000, 1001],
    "WindowWidth": [..., 500],
    "VOILUTSequence": [..., LUTS[:1], LUTS[1:]],
    "PhotometricInterpretation": ["MONOCHROME2", "MONOCHROME1"],
    "PixelSpacing": [..., [1, 2], [2, 1]],
    "ImageOrientationPatient": [..., [1, 0, 0, 0, 1, 0], [-1, 0, 0, 0, 1, 0]],
    "PatientID": ["a", "b", ...],
}


@pytest.mark.parametrize("orient", [False, True])
def test_what_is_reused_equals_what_is_worked_out_afresh(orient):
    """Each file differs from the last in one element. Deflated files never reuse anything."""
    rng = random.Random(0)
    tasks = Tasks(Job(dp.Recipe(12, orient=orient)))
    elements = {"SOPInstanceUID": "1.2"}
    for _ in range(200):
        keyword = rng.choice(list(CHOICES))
        elements[keyword] = rng.choice(CHOICES[keyword])
        items = [Item(0, "a", data=dicom(noise(0), syntax, **elements)) for syntax in ("explicit", "deflated")]
        reusing, fresh = (tasks.convert(item, lambda plane: 0) for item in items)
        assert reusing.records[0] | {"encoding": None} == fresh.records[0] | {"encoding": None}
        assert reusing.identity == fresh.identity
