"""MPEG-2, H.264 and HEVC video (PS3.5 8.2.5 to 8.2.11), decoded frame by frame through PyAV."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import av

from dicomprep.errors import Skip, cause
from dicomprep.limits import Limits
from dicomprep.pixels.frame import Frame
from dicomprep.readers.decode.layout import Decoded, PixelLayout
from dicomprep.readers.decode.pixel_data import PixelData, ToFrame
from dicomprep.recipe import Recipe

#: Only what DICOM allows. Left to itself, FFmpeg would also follow a playlist to other files and hosts.
_OPTIONS = {
    "format_whitelist": "mpeg,mpegts,mpegvideo,mov,mp4,h264,hevc",
    "codec_whitelist": "mpeg2video,h264,hevc",
    "protocol_whitelist": "none",
}


class VideoPixels(PixelData):
    """One stream that holds all frames. To go back, it is decoded from its start again.

    Args:
        stream: Its bytes.
        layout: What the header says of each frame.
        declared: The header's Number of Frames, if it has one.
        repairs: The file's, to which any are added.
        limits: Bounds on a frame's size.
    """

    lossy = True

    def __init__(
        self, stream: bytes, layout: PixelLayout, declared: int | None, repairs: set[str], limits: Limits
    ) -> None:
        self._stream = stream
        self._shape = layout.rows, layout.columns
        with self._opened() as (container, video):
            limits.check("pixels", video.width * video.height)
            self._rate = video.average_rate or video.guessed_rate
            packets = sum(packet.size > 0 for packet in container.demux(video))
        if packets < (declared or 1):
            raise Skip("truncated", f"the video is cut short: it has {packets:,} of {declared or 1:,} frames")
        self.frames = declared if declared and packets == 2 * declared else packets  # two fields make a frame
        if self.frames != declared:
            repairs.add(f"NumberOfFrames is too low, taken as {self.frames} from the video")
        self._pictures: Iterator[av.VideoFrame] = iter(())
        self._next = self.frames  # the number of the picture that comes next
        self._start: float | None = None

    @contextmanager
    def _opened(self) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
        try:
            with av.open(io.BytesIO(self._stream), "r", options=_OPTIONS, container_options=_OPTIONS) as container:
                if not container.streams.video:
                    raise Skip("damaged", "its stream holds no video")
                yield container, container.streams.video[0]
        except av.FFmpegError as error:
            raise Skip("damaged", f"the video is damaged or cut short: {cause(error)}") from error

    def _decoded(self) -> Iterator[av.VideoFrame]:
        with self._opened() as (container, video):
            video.codec_context.thread_count = 1
            video.codec_context.options = {"err_detect": "explode"}  # else it would paint over what is missing
            for packet in container.demux(video):
                for picture in packet.decode():
                    if packet.is_corrupt or picture.is_corrupt:
                        raise Skip("damaged", "the video is damaged or cut short")
                    yield picture

    def _picture(self, index: int) -> av.VideoFrame:
        if index < self._next:
            self._pictures = self._decoded()
            self._next = 0
        for picture in self._pictures:
            self._start = self._start if self._next else picture.time
            self._next += 1
            if self._next > index:
                return picture
        raise Skip("truncated", f"the video is cut short: it has {self._next:,} of {self.frames:,} frames")

    def frame(self, index: int, recipe: Recipe, to_frame: ToFrame) -> Frame:
        picture = self._picture(index)
        if (picture.height, picture.width) != self._shape:
            sizes = "{} x {}, and its header says {} x {}".format(picture.height, picture.width, *self._shape)
            raise Skip("damaged", f"the video is {sizes}")
        if picture.time is not None and self._start is not None:
            self.time = 1000 * (picture.time - self._start)
        elif self._rate:
            self.time = float(1000 * index / self._rate)
        is_deep = picture.format.components[0].bits > 8
        samples = picture.to_ndarray(format="rgb48le" if is_deep else "rgb24")
        return to_frame(Decoded(samples, 16 if is_deep else 8, False, "RGB"))

    def finish(self) -> None:
        if self._next < self.frames:
            self._picture(self.frames - 1)
