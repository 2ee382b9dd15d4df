"""A clip of H.264 to 224 x 224 uint8 planes: CPU time on one thread."""

import io
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import encapsulate, generate_fragments

import dicomprep as dp
from benchmarks import inputs
from benchmarks.dicomsdl_script import SIZE
from benchmarks.harness import OURS, Timing, check_alike, compare, heading, race

FRAMES = 100
PEER = "PyAV with OpenCV"
TINT = np.array([1.0, 0.7, 0.6])


def encoded(height: int, width: int, is_grey: bool) -> bytes:
    """An MP4 that pans over a radiograph, with a camera's noise, at x264's default quality."""
    scene = cv2.resize(inputs.eight_bit().pixel_array, (width + 2 * FRAMES, height + FRAMES))
    scene = (scene[..., None] * (np.ones(3) if is_grey else TINT)).astype(np.uint8)
    grain = np.random.default_rng(0).integers(0, 8, (height + 7 * FRAMES, width, 1), np.uint8).repeat(3, axis=2)
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        video = container.add_stream("libx264", rate=25, options={"preset": "veryfast"}, width=width, height=height)
        for number in range(FRAMES):
            view = scene[number : number + height, 2 * number : 2 * number + width]
            rgb = cv2.add(view, grain[7 * number : 7 * number + height])
            container.mux(video.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        container.mux(video.encode())
    return file.getvalue()


def save_clip(path: Path, height: int, width: int, is_grey: bool) -> Path:
    data = pydicom.Dataset()
    data.SOPClassUID = uid.VideoEndoscopicImageStorage
    data.SOPInstanceUID = uid.generate_uid()
    data.NumberOfFrames = FRAMES
    data.Rows = height
    data.Columns = width
    data.BitsAllocated = data.BitsStored = 8
    data.SamplesPerPixel = 1 if is_grey else 3
    data.PhotometricInterpretation = "MONOCHROME2" if is_grey else "YBR_PARTIAL_420"
    data.add_new("PixelData", "OB", encapsulate([encoded(height, width, is_grey)], has_bot=False))
    data.file_meta = pydicom.dataset.FileMetaDataset()
    data.file_meta.TransferSyntaxUID = uid.MPEG4HP41
    return inputs.save(data, path)


def pictures(path: Path) -> Iterator[av.VideoFrame]:
    stream = b"".join(generate_fragments(pydicom.dcmread(path).PixelData))
    with av.open(io.BytesIO(stream)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        yield from container.decode(video=0)


def script(path: Path, to_grey: Callable[[av.VideoFrame], NDArray]) -> NDArray:
    return np.stack([cv2.resize(to_grey(picture), SIZE, interpolation=cv2.INTER_AREA) for picture in pictures(path)])


def through_rgb(picture: av.VideoFrame) -> NDArray:
    """The luma of the colours that are shown, which is what dicomprep gives for colour."""
    return cv2.cvtColor(picture.to_ndarray(format="rgb24", threads=1), cv2.COLOR_RGB2GRAY)


def stored_luma(picture: av.VideoFrame) -> NDArray:
    """The stream's own luma, which is what dicomprep gives for grey. It differs for BT.709 and for vivid colours."""
    return picture.to_ndarray(format="gray", threads=1)


def main() -> None:
    cv2.setNumThreads(1)
    recipe = dp.Recipe(fit="stretch", window="full")
    heading(f"A clip of H.264 to planes, CPU time for each frame, on {inputs.ORIGIN}")
    with tempfile.TemporaryDirectory() as folder:
        for height, width, is_grey in ((480, 640, False), (1080, 1920, False), (480, 640, True), (1080, 1920, True)):
            path = save_clip(Path(folder, "a.dcm"), height, width, is_grey)
            rivals: dict[str, Callable[[], object]] = {
                OURS: partial(dp.preprocess, path, recipe),
                PEER: partial(script, path, stored_luma if is_grey else through_rgb),
            }
            if not is_grey:
                rivals["the same on the stored luma"] = partial(script, path, stored_luma)
            for name, work in rivals.items():
                check_alike(name, work(), rivals[OURS](), most=2)
            rivals["the decoder alone"] = lambda path=path: sum(1 for _ in pictures(path))
            timings = race(rivals, 5, 1, time.process_time)
            for_each_frame = {name: Timing(timing.median / FRAMES, timing.spread) for name, timing in timings.items()}
            compare(f"{'Grey' if is_grey else 'Colour'}, {width} x {height}", for_each_frame, 1.5, peer=PEER)


if __name__ == "__main__":
    main()
