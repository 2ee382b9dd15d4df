import gzip
import random
import struct
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest

import dicomprep as dp
from tests.builders import ENCODERS, LOSSLESS, SAMPLES, cached, column, dicom, reasons, unit
from tests.common import noise, write

RGB = {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB"}


def stored(data, shape, bits):
    """The stored values, counted from the lowest that the bits can hold."""
    return np.rint(unit(data, shape, window="full") * (2**bits - 1))


@pytest.mark.parametrize("syntax", LOSSLESS)
@pytest.mark.parametrize(("dtype", "bits"), [("u1", 8), ("u2", 12), ("u2", 16), ("i2", 13), ("i2", 16)])
def test_every_lossless_syntax_gives_the_stored_values(syntax, dtype, bits):
    rng = np.random.default_rng(bits)
    for frames in (1, 3):
        shape = tuple(rng.integers(33, 50, 2).tolist())
        counted = rng.integers(0, 2**bits, (frames, *shape)) // 8 * 8 + 7
        pixels = (counted - (2 ** (bits - 1) if dtype == "i2" else 0)).astype(dtype)
        assert np.array_equal(stored(dicom(pixels, syntax, BitsStored=bits), shape, bits), counted)


@pytest.mark.parametrize("syntax", LOSSLESS)
def test_colour_gives_luma_in_every_syntax(syntax):
    pixels = noise(0, (40, 36, 3), 256, np.uint8)
    expected = pixels @ [0.299, 0.587, 0.114] / 255
    assert unit(dicom(pixels, syntax, **RGB), (40, 36))[0] == pytest.approx(expected, abs=1e-5)


def test_planar_and_ybr_colour():
    red_and_grey = np.array([[[255, 0, 0], [100, 100, 100]]], np.uint8)
    layouts = [
        ({"PlanarConfiguration": 1}, [255, 100, 0, 100, 0, 100], [0.299, 100 / 255]),
        ({"PhotometricInterpretation": "YBR_FULL"}, [76, 85, 255, 100, 128, 128], [0.299, 100 / 255]),
        ({"PhotometricInterpretation": "YBR_FULL_422"}, [51, 102, 128, 128], [0.2, 0.4]),
    ]
    for elements, samples, expected in layouts:
        data = dicom(red_and_grey, PixelData=("OB", bytes(samples)), **RGB | elements)
        assert unit(data, (1, 2))[0, 0] == pytest.approx(expected, abs=1 / 255)


@pytest.mark.parametrize(("dtype", "bits"), [("u1", 8), ("u2", 12)])
def test_lossy_jpeg_comes_close(dtype, bits):
    ramp = (np.add.outer(np.arange(32), np.arange(32)) * 2 ** (bits - 6)).astype(dtype)
    assert np.abs(stored(dicom(ramp, "jpeg", BitsStored=bits), 32, bits)[0] - ramp).max() <= 3


@pytest.mark.parametrize("syntax", ["explicit", "big-endian", "rle"])
def test_thirty_two_bits(syntax):
    pixels = np.array([[-(2**31), 0, 2**30, 2**31 - 1]], np.int32)
    if syntax == "rle":  # pydicom's encoder stops at 16 bits: four segments of one literal run each
        segments = [b"\x03" + pixels.astype(">i4").tobytes()[i::4] + b"\0" for i in range(4)]
        frame = struct.pack("<16I", 4, 64, 70, 76, 82, *[0] * 11) + b"".join(segments)
        data = dicom(pixels, "jpeg-ls", streams=[frame]).replace(
            b"1.2.840.10008.1.2.4.80", b"1.2.840.10008.1.2.5\0\0\0"
        )
    else:
        data = dicom(pixels, syntax)
    assert unit(data, (1, 4))[0, 0] == pytest.approx([0, 0.5, 0.75, 1], abs=1e-5)


def test_one_bit_frames_that_end_inside_a_byte():
    bits = noise(0, (3, 5, 3), 2, np.uint8)
    packed = np.packbits(bits, bitorder="little").tobytes()
    assert np.array_equal(stored(dicom(bits, BitsAllocated=1, BitsStored=1, PixelData=("OB", packed)), (5, 3), 1), bits)


def test_twelve_packed_bits():
    data = dicom([[0, 0]], BitsAllocated=12, BitsStored=12, PixelData=("OW", bytes([0x23, 0x61, 0x45, 0])))
    assert stored(data, (1, 2), 12).tolist() == [[[0x123, 0x456]]]


def test_bits_outside_bits_stored_are_ignored():
    assert stored(dicom([[0xF005, 0x1FFF]], BitsStored=12), (1, 2), 12).tolist() == [[[5, 4095]]]
    assert stored(dicom([[0x0050, 0xFFF0]], BitsStored=12, HighBit=15), (1, 2), 12).tolist() == [[[5, 4095]]]
    assert stored(dicom([[5, 4095]], BitsStored=12, HighBit=15), (1, 2), 12).tolist() == [[[5, 4095]]]


def test_an_unsigned_stream_under_a_signed_header():
    data = dicom(np.full((32, 32), 6192, np.uint16), "jpeg-2000", BitsStored=13, PixelRepresentation=1)
    assert set(stored(data, 32, 13).ravel() - 4096) == {-2000}


@pytest.mark.parametrize("table", [True, False])
def test_frames_in_several_fragments(table):
    pixels = noise(0, (3, 20, 20))
    assert np.array_equal(stored(dicom(pixels, "jpeg-ls", fragments=3, table=table), 20, 16), pixels)


@pytest.mark.parametrize("syntax", ["implicit", "explicit", "big-endian"])
def test_without_preamble_or_file_meta(syntax):
    pixels = noise(0)
    data = dicom(pixels, syntax)
    bare = data[data.index(b"\0\x08\0\x16" if syntax == "big-endian" else b"\x08\0\x16\0") :]
    for variant in (data[128:], data[132:], bare, bytes(128) + bare, b" " + bare, gzip.compress(data)):
        assert np.array_equal(stored(variant, (24, 20), 16)[0], pixels)


def test_a_transfer_syntax_that_lies():
    data = dicom(noise(0)).replace(b"1.2.840.10008.1.2.1\0", b"1.2.840.10008.1.2\0\0\0")
    assert np.array_equal(stored(data, (24, 20), 16)[0], noise(0))


def test_harmless_header_faults_are_mended_and_flagged(tmp_path):
    clean = dicom(noise(0), RescaleSlope="1.5", WindowCenter=3000, WindowWidth=6000, InstanceNumber=77)
    faults = {
        "comma": clean.replace(b"1.5 ", b"1,5 "),
        "number": clean.replace(b"IS\2\x0077", b"IS\2\x00?!"),
        "photometric": clean.replace(b"MONOCHROME2", b" " * 11),
    }
    for name, data in faults.items():
        write(tmp_path / "in" / name, data.replace(b"CS\2\0OT", b"CS\2\0" + name[:2].encode()))
        cache = cached(tmp_path / "in" / name, tmp_path / name)
        assert np.array_equal(cache[0], dp.preprocess(clean, cache.recipe)[0])
        assert column(cache, "flags") == [["repaired"]]


@pytest.mark.parametrize(
    ("character_set", "text"),
    [("ISO_IR 100", "Müller"), ("ISO_IR 192", "王小东"), ("ISO_IR 144", "Иван"), (["", "ISO 2022 IR 87"], "山田")],
)
def test_character_sets_and_odd_uids(tmp_path, character_set, text):
    write(tmp_path / "a", dicom(noise(0), SpecificCharacterSet=character_set, PatientID=text, SOPInstanceUID="ID_4f2a"))
    cache = cached(tmp_path / "a", tmp_path / "out")
    assert (column(cache, "patient_id"), column(cache, "sop_uid")) == ([text], ["ID_4f2a"])


@pytest.mark.parametrize("syntax", [*LOSSLESS, "jpeg"])
def test_a_cut_file_is_never_a_partial_image(syntax):
    data = dicom(noise(0, (2, 40, 40), 256, np.uint8), syntax)
    for end in range(0, len(data) - 12, 37):
        with pytest.raises(dp.DicomprepError):
            dp.preprocess(data[:end])


@pytest.mark.parametrize("syntax", ENCODERS)
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_a_cut_stream_in_a_whole_file_is_an_error(syntax, ending):
    pixels = noise(0, (256, 256), 256, np.uint8)
    stream = bytes(ENCODERS[syntax][1](pixels, 8))
    with pytest.raises(dp.DicomprepError):
        dp.preprocess(dicom(pixels, syntax, streams=[stream[: len(stream) * 2 // 3] + ending]))


def test_a_whole_jpeg_without_its_end_marker_is_read():
    pixels = noise(0, (32, 32))
    stream = bytes(ENCODERS["jpeg-lossless"][1](pixels, 16))
    assert np.array_equal(stored(dicom(pixels, "jpeg-lossless", streams=[stream[:-2]]), 32, 16)[0], pixels)


def test_damaged_samples_give_a_plane_or_a_clear_error():
    rng, outcomes = random.Random(0), set()
    for path in sorted(SAMPLES.rglob("*.dcm")):
        original = path.read_bytes()
        for _ in range(12):
            data = bytearray(original[: rng.choice([None, None, rng.randrange(len(original))])])
            for _ in range(rng.randint(1, 6) if data else 0):
                data[rng.randrange(min(len(data), 1000))] = rng.randrange(256)
            try:
                outcomes.add(dp.preprocess(bytes(data), dp.Recipe(16)).shape[1:])
            except dp.DicomprepError:
                outcomes.add("error")
    assert outcomes == {(16, 16), "error"}


def test_limits_refuse_before_memory_is_spent():
    stream = bytearray(imagecodecs.jpegls_encode(noise(0)))
    at = stream.index(b"\xff\xf7") + 5
    stream[at : at + 4] = struct.pack(">HH", 60000, 60000)
    whole = dicom(noise(0), "deflated")
    meta = whole[: whole.index(b"1.2.840.10008.1.2.1.99") + 22]
    cases = {
        "pixels is 4,294,836,225": dicom(noise(0), Rows=65535, Columns=65535),
        "pixels is 3,600,000,000": dicom(noise(0), "jpeg-ls", streams=[bytes(stream)]),
        "frames is 2,000,000,000": dicom(noise(0), NumberOfFrames=2_000_000_000),
        "header_bytes is": meta + zlib.compress(b"\x09\0\x10\0OB\0\0\0\0\0\xf0" + bytes(1 << 20), wbits=-15),
    }
    tracemalloc.start()
    for message, data in cases.items():
        with pytest.raises(dp.DicomprepError, match=message):
            dp.preprocess(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    with pytest.raises(dp.DicomprepError, match="--limit pixels="):
        dp.preprocess(dicom(noise(0)), limits=dp.Limits(pixels=479))
    assert len(dp.preprocess(dicom(noise(0)), limits=dp.Limits(pixels=480))) == 1


@pytest.mark.parametrize("syntax", ["explicit", "deflated"])
def test_memory_follows_the_frame_and_not_the_file(tmp_path, syntax):
    frames = np.zeros((100, 512, 512), np.uint16) + np.arange(100, dtype=np.uint16)[:, None, None]
    path, recipe = write(tmp_path / "big.dcm", dicom(frames, syntax)), dp.Recipe(8, dtype="uint16", window="full")
    dp.preprocess(dicom(frames[0]), recipe)
    tracemalloc.start()
    planes = dp.preprocess(path, recipe)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert planes[:, 4, 4].tolist() == list(range(100))
    assert peak < frames.nbytes / 5


@pytest.mark.parametrize("syntax", ["jpeg-lossless", "jpeg-ls", "jpeg-2000"])
def test_a_stream_that_holds_more_than_its_header_says(syntax):
    pixels = noise(0, (3, 32, 32))
    streams = [bytes(ENCODERS[syntax][1](frame << 4, 16)) for frame in pixels]
    high = dicom(pixels, syntax, streams=streams, BitsStored=12, HighBit=15, NumberOfFrames=1)
    assert np.array_equal(stored(high, 32, 12), pixels)
    deep = dicom(pixels, syntax, streams=streams, BitsAllocated=8, BitsStored=8)
    assert np.array_equal(stored(deep, 32, 16), pixels << 4)


@pytest.mark.parametrize("syntax", ["explicit", "jpeg-ls"])
def test_air_that_was_wrapped_in_twelve_bits_is_mended_and_metal_is_not_taken_for_it(tmp_path, syntax):
    slices = [[35, 35, 0, 2000], [3096, 3072, 3996, 35], [4095, 2600, 3200, 35]]
    for z, values in enumerate(slices):
        write(tmp_path / f"in/{z}", dicom(np.tile(np.uint16(values), (4, 1)), syntax, Modality="CT", BitsStored=12))
    cache = cached(tmp_path / "in", tmp_path / "out", dp.Recipe(4, window="hu"))
    assert dp.to_hu(cache[:2])[:, 0].tolist() == [[35, 35, 0, 2000], [-1000, -1024, -100, 35]]
    assert dp.to_hu(cache[2])[0, 1] == 2600 and column(cache, "flags") == [[], ["repaired"], []]


def test_pixels_that_may_be_damaged_are_cached_only_on_request(tmp_path):
    stream = bytes(imagecodecs.jpeg8_encode(noise(0, (16, 16), 256).astype(np.uint8)))
    path = write(
        tmp_path / "a",
        dicom(np.zeros((16, 16), np.uint8), "jpeg", streams=[stream[:-2] + b"\x12\x34\x56\x78" + stream[-2:]]),
    )
    with pytest.raises(dp.DicomprepError, match="may be damaged.*--keep-suspect"):
        dp.preprocess(path)
    assert reasons(cached(path, tmp_path / "out")) == {"a": "damaged"}
    assert "suspect" in column(cached(path, tmp_path / "out", keep_suspect=True), "flags")[0]
    assert cached(path, tmp_path / "out", tags="Modality").rows.tolist() == [0]  # a new tag takes nothing back
    planes = dp.Cache(tmp_path / "out")[:]
    (tmp_path / "out/planes-00000.npy").unlink()
    assert dp.verify(tmp_path / "out", repair=True).ok and np.array_equal(dp.Cache(tmp_path / "out")[:], planes)
