import io
import shutil
import subprocess
import sys

import numpy as np
import pydicom
import pytest

import dicomprep as dp
from tests.builders import cached, column, dicom, reasons
from tests.common import noise, write

pytestmark = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")

#: The end of the transfer syntax, and how ffmpeg writes it.
CODECS = {
    "mpeg2": ("100", "-c:v mpeg2video -q:v 1 -qmin 1 -bf 2 -f mpeg2video"),
    "h264": ("102", "-c:v libx264 -crf 10 -f mp4"),
    "h264 in a transport stream": ("102", "-c:v libx264 -crf 10 -f mpegts"),
    "hevc": ("107", "-c:v libx265 -x265-params crf=10:log-level=none -f mp4"),
}
Y, X = np.mgrid[:48, :64]
FRAMES = np.stack([128 + 100 * np.sin(X / 9 + k) * np.cos(Y / 7) for k in range(10)]).astype(np.uint8)
RECIPE = {"size": (48, 64), "window": "full"}


def video(tmp_path, codec, keep=1.0, **elements):
    end, flags = CODECS[codec]
    command = f"ffmpeg -y -v error -f rawvideo -pix_fmt gray -s 64x48 -r 25 -i - -pix_fmt yuv420p {flags}"
    subprocess.run([*command.split(), tmp_path / "stream"], input=FRAMES.tobytes(), check=True)
    stream = (tmp_path / "stream").read_bytes()
    colour = {"SamplesPerPixel": 3, "PhotometricInterpretation": "YBR_PARTIAL_420", "Modality": "US"}
    streams = [stream[: int(keep * len(stream))]]
    data = dicom(np.stack([FRAMES] * 3, -1), "jpeg", streams=streams, fragments=2, table=False, **colour | elements)
    file = pydicom.dcmread(io.BytesIO(data))
    file.file_meta.TransferSyntaxUID = f"1.2.840.10008.1.2.4.{end}"
    file.save_as(tmp_path / "clip.dcm")
    return tmp_path / "clip.dcm"


@pytest.mark.parametrize("codec", CODECS)
def test_the_frames_that_went_in_come_out(tmp_path, codec):
    cache = cached(video(tmp_path, codec), tmp_path / "cache", dp.Recipe(**RECIPE))
    assert np.abs(cache[:].astype(int) - FRAMES).mean(axis=(1, 2)).max() < 2
    assert column(cache, "frame_time") == pytest.approx(np.arange(10) * 40)
    assert "lossy" in column(cache, "flags")[0]


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("codec", CODECS)
def test_a_cut_stream_fails(tmp_path, codec, every):
    cache = cached(video(tmp_path, codec, 0.8), tmp_path / "cache", dp.Recipe(16, every=every))
    assert len(cache) == 0 and reasons(cache)["clip.dcm"] in ("truncated", "damaged")


def test_every_nth_frame_keeps_its_number_and_its_time(tmp_path):
    path = video(tmp_path, "h264", FrameTime=50)
    cache = cached(path, tmp_path / "cache", dp.Recipe(**RECIPE, every=4))
    assert np.array_equal(cache[:], dp.preprocess(path, dp.Recipe(**RECIPE))[::4])
    assert (column(cache, "frame"), column(cache, "frame_time")) == ([0, 4, 8], [0, 200, 400])


def test_every_nth_frame_under_one_window_for_the_series(tmp_path):
    frames = noise(0, (7, 8, 8), 1000) * np.arange(1, 8, dtype=np.uint16)[:, None, None]
    path = write(tmp_path / "in/a", dicom(frames, SeriesInstanceUID="1.2", FrameTimeVector=[0, 1, 2, 3, 4, 5, 6]))
    cache = cached(path, tmp_path / "cache", dp.Recipe(8, window="minmax", scope="series", every=3))
    assert column(cache, "frame_time") == [0, 6, 21]
    assert set(column(cache, "window_high")) == {frames[::3].max()}


def test_without_the_extra_a_video_is_skipped_with_the_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "dicomprep.readers.decode.video", raising=False)
    with pytest.raises(dp.DicomprepError, match=r'pip install "dicomprep\[video\]"'):
        dp.preprocess(video(tmp_path, "mpeg2"))
