"""Streams and headers that are odd but whole are read. Those that are damaged are never silently kept."""

import random
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest

import dicomprep as dp
from tests.builders import ENCODERS, cached, column, dicom, item, reasons
from tests.common import noise, write


def stored(data, shape):
    return dp.preprocess(data, dp.Recipe(shape, "stretch", "uint16", "full"))[0]


def with_syntax(data, uid):
    """The same bytes under another Transfer Syntax UID."""
    value = uid.encode() + bytes(len(uid) % 2)
    at = data.index(b"\x02\x00\x10\x00UI") + 6
    return data[:at] + len(value).to_bytes(2, "little") + value + data[at + 2 + data[at] :]


def outcome(tmp_path, data):
    """The reason for a file's skip, or else its row's flags."""
    cache = cached(write(tmp_path / "in/a", data), tmp_path / "out", dp.Recipe(16, window="full"), overwrite=True)
    return reasons(cache).get("a") or column(cache, "flags")[0]


@pytest.mark.parametrize("kind", ["8 bits", "12 bits", "colour", "lossless"])
def test_fill_bytes_may_come_before_any_marker(kind):
    pixels = {"8 bits": noise(0, (16, 24), 256, np.uint8), "colour": noise(0, (16, 24, 3), 256, np.uint8)}.get(
        kind, noise(0, (16, 24))
    )
    syntax = "jpeg-lossless" if kind == "lossless" else "jpeg"
    elements = {"SamplesPerPixel": 3, "PhotometricInterpretation": "YBR_FULL_422"} if kind == "colour" else {}
    plain = bytes(ENCODERS[syntax][1](pixels, 12))
    scan = plain.index(b"\xff\xda") + 2
    filled = (
        plain[:2]
        + re.sub(b"\xff(?=[\xc0-\xc4\xda\xdb])", b"\xff\xff\xff", plain[2:scan])
        + plain[scan:-2]
        + b"\xff\xff\xff\xd9"
    )
    found, expected = (
        stored(dicom(pixels, syntax, streams=[stream], **elements), (16, 24)) for stream in (filled, plain)
    )
    assert np.array_equal(found, expected)


def test_overshoot_of_the_reversible_wavelet_is_clipped():
    box = np.pad(np.full((20, 20), 4095, np.uint16), 14)
    ringing = box + 300 * np.eye(48, dtype=np.uint16) * (box > 0)  # as a stream that was cut to size decodes
    stream = bytes(imagecodecs.jpeg2k_encode(ringing, codecformat="j2k", reversible=True))
    data = with_syntax(dicom(box, "jpeg-2000", streams=[stream], BitsStored=12), "1.2.840.10008.1.2.4.91")
    assert np.array_equal(stored(data, 48), (box > 0) * 65535)


def test_ges_private_syntax_has_big_endian_pixels_under_a_little_endian_header():
    data = with_syntax(dicom(noise(0).byteswap(), "implicit"), "1.2.840.113619.5.2")
    assert np.array_equal(stored(data, (24, 20)), noise(0))


def test_an_unknown_syntax_is_never_guessed(tmp_path):
    assert outcome(tmp_path, with_syntax(dicom(noise(0)), "1.2.3.4.5")) == "unsupported"


@pytest.mark.parametrize("syntax", ["jpeg-lossless", "jpeg-ls", "jpeg-2000"])
@pytest.mark.parametrize("labelled", [True, False])
def test_a_stream_that_was_never_encapsulated(syntax, labelled):
    pixels = noise(0, top=65536)  # so that the stream is longer than the plain samples
    stream = bytes(ENCODERS[syntax][1](pixels, 16))
    data = dicom(pixels, PixelData=("OB", stream + bytes(len(stream) % 2)))
    assert np.array_equal(stored(with_syntax(data, ENCODERS[syntax][0]) if labelled else data, (24, 20)), pixels)


@pytest.mark.parametrize("frames", [1, 3])
def test_an_uncompressed_frame_may_begin_like_a_jpeg(frames):
    pixels = noise(0, (frames, 24, 20), 65536)
    pixels[:, 0, :2] = 0xD8FF, 0xE0FF
    data = dicom(pixels, "jpeg-ls", streams=[frame.tobytes() for frame in pixels], table=False)
    planes = dp.preprocess(
        with_syntax(data, "1.2.840.10008.1.2.1.98"), dp.Recipe((24, 20), dtype="uint16", window="full")
    )
    assert np.array_equal(planes, pixels)


def test_a_missing_item_delimiter_is_read_and_flagged(tmp_path):
    inner = item(CodeValue="A")
    inner.is_undefined_length_sequence_item = True
    outer = item(ProcedureCodeSequence=[inner])["ProcedureCodeSequence"]
    outer.is_undefined_length = True
    data = dicom(noise(0), ProcedureCodeSequence=outer).replace(b"\xfe\xff\x0d\xe0" + bytes(4), b"")
    assert np.array_equal(stored(data, (24, 20)), noise(0))
    assert outcome(tmp_path, data) == ["repaired"]


@pytest.mark.parametrize("syntax", ["jpeg-2000", "htj2k"])
def test_a_missing_end_marker_is_read_and_flagged_but_a_cut_is_not(tmp_path, syntax):
    stream = bytes(ENCODERS[syntax][1](noise(0), 16))
    assert np.array_equal(stored(dicom(noise(0), syntax, streams=[stream[:-2]]), (24, 20)), noise(0))
    assert outcome(tmp_path, dicom(noise(0), syntax, streams=[stream[:-2]])) == ["repaired"]
    assert outcome(tmp_path, dicom(noise(0), syntax, streams=[stream[:-40]])) == "truncated"


def is_loud(data):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            dp.preprocess(data)
        except dp.DicomprepError as error:
            assert "dicomprep itself" not in str(error)
            return True
    return any("may be damaged" in str(warning.message) for warning in caught)


CODINGS = {
    "lossless": ("jpeg-lossless", lambda a: imagecodecs.jpeg8_encode(a, lossless=True)),
    "lossless, predictor 6": ("jpeg-lossless", lambda a: imagecodecs.jpeg8_encode(a, lossless=True, predictor=6)),
    "quality 90": ("jpeg", lambda a: imagecodecs.jpeg8_encode(a, 90)),
    "quality 97": ("jpeg", lambda a: imagecodecs.jpeg8_encode(a, 97)),
    "quality 100": ("jpeg", lambda a: imagecodecs.jpeg8_encode(a, 100)),
    "JPEG-LS": ("jpeg-ls", lambda a: imagecodecs.jpegls_encode(a, out=2 * a.nbytes)),
    "JPEG 2000": ("jpeg-2000", lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k", reversible=True)),
}


@pytest.mark.parametrize("coding", CODINGS)
def test_zeroed_stretches_are_loud_and_black_borders_are_not(coding):
    syntax, encode = CODINGS[coding]
    rng = random.Random(0)
    for seed in range(8):
        pixels = noise(seed, (128, 128), 256, np.uint8)
        stream = bytes(encode(pixels))
        start = rng.randrange(len(stream) // 4, len(stream) // 2)
        for stop in (start + 1024, len(stream) - 2):
            assert is_loud(dicom(pixels, syntax, streams=[stream[:start] + bytes(stop - start) + stream[stop:]]))
        bordered = np.pad(pixels, ((100 * seed, 200), (40 * seed, 40)))
        assert not is_loud(dicom(bordered, syntax, streams=[bytes(encode(bordered))]))


@pytest.mark.parametrize(("relationship", "expected"), [("LOG", [0, 128]), ("LIN", [255, 127])])
def test_the_modality_lut_of_a_logarithmic_angiogram_is_not_for_display(relationship, expected):
    falling = item(LUTDescriptor=("US", [256, 0, 16]), LUTData=("US", list(range(255, -1, -1))))
    data = dicom(
        np.array([[0, 128]], np.uint8),
        SOPClassUID="1.2.840.10008.5.1.4.1.1.12.1",
        PixelIntensityRelationship=relationship,
        ModalityLUTSequence=[falling],
        WindowCenter=128,
        WindowWidth=256,
    )
    assert dp.preprocess(data, dp.Recipe((1, 2))).ravel().tolist() == expected


def test_threads_leave_warnings_as_they_were():
    files = [dicom(noise(n), "deflated") for n in range(8)] * 25
    before = list(warnings.filters)
    with ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(dp.preprocess, files))) == 200
    assert warnings.filters == before


@pytest.mark.parametrize("syntax", ["implicit", "big-endian", "deflated", "rle", *ENCODERS])
def test_no_damage_passes_for_a_fault_of_dicomprep(syntax):
    lut = item(LUTDescriptor=("US", [2, 0, 16]), LUTData=("OW", b"\0\0\xff\xff"))
    place = {"ImagePositionPatient": [0, 0, 1], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [1, 1]}
    original = dicom(
        noise(0, (2, 12, 12)), syntax, BitsStored=12, VOILUTSequence=[lut], AcquisitionTime="1200", **place
    )
    rng = random.Random(0)
    loud = 0
    for _ in range(300):
        data = bytearray(original)
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(132, len(data))] = rng.choice([0, 255, rng.randrange(256)])
        loud += is_loud(bytes(data))
    assert loud


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_error_within_an_htj2k_stream_never_leaves_the_rest_black():
    pixels = noise(0, (200, 200)) | 1
    original = dicom(pixels, "htj2k")
    rng = random.Random(0)
    loud = 0
    for _ in range(40):
        data = bytearray(original)
        place = rng.randrange(1000, len(data) - 100)
        data[place : place + 40] = rng.randbytes(40)
        if is_loud(bytes(data)):
            loud += 1
        else:
            assert stored(bytes(data), pixels.shape)[-1].any()
    assert loud
    pixels[-1] = 0
    assert np.array_equal(stored(dicom(pixels, "htj2k"), pixels.shape), pixels)
