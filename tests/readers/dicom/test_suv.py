"""By hand: 70 kg and 350 MBq make 5,000 Bq/ml an SUV of 1. The half-life is an hour."""

import pytest
from pydicom import DataElement

import dicomprep as dp
from tests.builders import dicom, item

DRUG = {"RadionuclideTotalDose": 350e6, "RadionuclideHalfLife": 3600, "RadiopharmaceuticalStartTime": "110000"}
SCAN = {
    "Modality": "PT",
    "Units": "BQML",
    "DecayCorrection": "START",
    "PatientWeight": 70,
    "SeriesDate": "20200102",
    "SeriesTime": "120000",
}
BED = {"AcquisitionTime": "130000", "ActualFrameDuration": 1, "FrameReferenceTime": 3_600_000}
MAPPING = item(MeasurementUnitsCodeSequence=[item(CodeValue="Bq/ml")], RealWorldValueSlope=2, RealWorldValueIntercept=0)
ENHANCED = {
    "Units": ...,
    "DecayCorrection": ...,
    "DecayCorrected": "YES",
    "DecayCorrectionDateTime": "20200102120000",
    "SharedFunctionalGroupsSequence": [item(RealWorldValueMappingSequence=[MAPPING])],
}


def suv(drug=None, **elements):
    data = dicom([[5000]], RadiopharmaceuticalInformationSequence=[item(**DRUG | (drug or {}))], **SCAN | elements)
    return dp.to_suv(dp.preprocess(data, dp.Recipe(1, window="suv"))).item()


@pytest.mark.parametrize(
    ("drug", "elements", "expected"),
    [
        ({}, {}, 2),
        ({}, {"RescaleSlope": 3}, 6),
        ({}, {"DecayCorrection": "ADMIN"}, 1),
        ({"RadionuclideTotalDose": 350}, {}, 2),
        ({"RadiopharmaceuticalStartDateTime": "20200102100000"}, {}, 4),
        ({"RadiopharmaceuticalStartTime": "233000"}, {"SeriesTime": "003000"}, 2),
        ({"RadiopharmaceuticalStartTime": "233000"}, {"SeriesDate": "00010101", "SeriesTime": "003000"}, 2),
        ({"RadiopharmaceuticalStartTime": "223000"}, {"SeriesDate": "99991231", "SeriesTime": "233000"}, 2),
        ({}, {"DecayCorrection": "NONE", "AcquisitionTime": "130000", "ActualFrameDuration": 1}, 4),
        (
            {},
            {
                "SeriesTime": "180000",
                "AcquisitionTime": "130000",
                "ActualFrameDuration": 1,
                "FrameReferenceTime": 3_600_000,
            },
            2,
        ),
        ({}, {"PatientWeight": 70_000}, 2),
        ({"RadiopharmaceuticalStartDateTime": "20200102100000+0000"}, {"TimezoneOffsetFromUTC": "+0100"}, 2),
        (
            {"RadiopharmaceuticalStartDateTime": "20200102160000+0000"},
            {"AcquisitionDateTime": "20200102120000-0500"},
            2,
        ),
        ({"RadiopharmaceuticalStartDateTime": "20200102090000+0000"}, {}, 2),  # Start Time is local
        ({"RadiopharmaceuticalStartDateTime": "20200101100000"}, {}, 4),
        ({"RadiopharmaceuticalStartDateTime": "20200103100000"}, {}, 4),
        ({"RadiopharmaceuticalStartDateTime": "20200101120000", "RadionuclideHalfLife": 86400}, {}, 2),
        ({}, BED | {"SeriesTime": "123000"}, 2),
        ({}, BED | {"FrameReferenceTime": 0}, 2),
        (
            {},
            {
                "a": DataElement(0x00710010, "LO", "SIEMENS MED PT"),
                "b": DataElement(0x00711022, "DT", "20200102130000"),
            },
            4,
        ),
        ({}, ENHANCED, 4),
        ({}, BED | {"SeriesTime": "130000"}, 2),
        ({"RadiopharmaceuticalStartDateTime": "20200102000000"}, {}, 2),
        ({}, {"Units": "GML", "RescaleSlope": 0.001}, 5),
        (
            {},
            {"Units": "GML", "RescaleSlope": 0.001, "SUVType": "IBW", "PatientSex": "M", "PatientSize": 1.52},
            5 * 70 / 48,
        ),
    ],
)
def test_right_values(drug, elements, expected):
    assert suv(drug, **elements) == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize(
    ("drug", "elements", "tag"),
    [
        ({}, {"PatientWeight": ...}, "PatientWeight"),
        ({"RadionuclideHalfLife": ...}, {}, "RadionuclideHalfLife"),
        ({}, {"Units": ...}, "Units"),
        ({}, {"Units": "CNTS"}, "7053"),
    ],
)
def test_what_is_missing_is_named(drug, elements, tag):
    with pytest.raises(dp.DicomprepError, match=tag):
        suv(drug, **elements)


def test_windows_in_suv():
    planes = dp.preprocess(dicom([[5]], Modality="PT", Units="GML"), dp.Recipe(1, window="suv"))
    assert dp.BatchTransform(0, 1, windows=[(10, 20)], units="suv")(planes).item() == pytest.approx(0.25)


def converted(shared, own, contents=({}, {}), **elements):
    """The SUV of two legacy converted frames, whose classic attributes are `shared` and each frame's `own`."""
    classic = {"Units": "BQML", "DecayCorrection": "START", "RadiopharmaceuticalInformationSequence": [item(**DRUG)]}
    groups = {
        "SharedFunctionalGroupsSequence": [
            item(UnassignedSharedConvertedAttributesSequence=[item(**classic | shared)])
        ],
        "PerFrameFunctionalGroupsSequence": [
            item(UnassignedPerFrameConvertedAttributesSequence=[item(**values)], FrameContentSequence=[item(**content)])
            for values, content in zip(own, contents, strict=True)
        ],
    }
    data = dicom([[[5000]]] * 2, **SCAN | {"Units": ..., "DecayCorrection": ...} | groups | elements)
    return dp.to_suv(dp.preprocess(data, dp.Recipe(1, window="suv"))).ravel().tolist()


def test_legacy_converted_frames_have_the_attributes_of_their_classic_images():
    assert converted({}, [{}, {}]) == pytest.approx([2, 2], abs=0.003)
    assert converted({"SeriesTime": "130000"}, [{}, {}], SeriesTime="200000") == pytest.approx([4, 4], abs=0.003)
    factors = [{"a": DataElement(0x70531000, "DS", factor)} for factor in (0.001, 0.002)]
    assert converted({"Units": "CNTS"}, factors) == pytest.approx([5, 10], abs=0.003)


def test_legacy_converted_beds_keep_their_own_times():
    beds = [{"FrameAcquisitionDateTime": f"20200102{hour}0000", "FrameAcquisitionDuration": 1} for hour in (12, 13)]
    first = {"AcquisitionDateTime": "20200102120000"}
    assert converted({"DecayCorrection": "NONE"}, [{}, {}], beds, **first) == pytest.approx([2, 4], abs=0.003)
    references = [{"FrameReferenceTime": 0}, {"FrameReferenceTime": 3_600_000}]
    assert converted({}, references, beds, SeriesTime="180000", **first) == pytest.approx([2, 2], abs=0.003)
