"""The pictures of an MPEG-2, H.264 or HEVC stream, from PyAV, with the checks that the stream is whole."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from dicomprep.errors import Skip
from dicomprep.limits import Limits
from dicomprep.readers.decode import containers, nal_units

#: Only what DICOM allows. Left to itself, FFmpeg would also follow a playlist to other files and hosts.
_OPTIONS = {
    "format_whitelist": "mpeg,mpegts,mpegvideo,mov,mp4,h264,hevc",
    "codec_whitelist": "mpeg2video,h264,hevc",
    "protocol_whitelist": "none",
}
#: Packets that may give no picture, such as those of an open first GOP that refer to the GOP before.
_MOST_UNSHOWN = 64
#: With more uneven steps in time than this, it is the rate that varies, and no picture is missing.
_MOST_LEAPS = 4
_OTHER_CONTAINERS = {b"\x1aE\xdf\xa3": "Matroska", b"RIFF": "AVI"}
_MP4 = "mov"
_FILLER = b"\x5a\xa7\x3c\xd1" * 64


class Clip:
    """One pass through a video. It is open until `pictures` has run out or is dropped.

    Args:
        data: The stream, in MP4, in an MPEG transport or program stream, or bare.
        limits: Bounds on the size and the number of its pictures.
    """

    def __init__(self, data: bytes, limits: Limits) -> None:
        self._limits = limits
        if name := _OTHER_CONTAINERS.get(data[:4]):
            raise Skip("unsupported", f"the video is in {name}, which DICOM doesn't allow; remux it to MP4")
        containers.check_boxes(data)
        given, data = data, containers.with_joints_marked(data)
        with _blaming_the_stream(), ExitStack() as stack:
            container = av.open(io.BytesIO(data), "r", container_options=_OPTIONS)
            stack.enter_context(container)
            video = _video_in(container)
            self._decoder = video.codec_context
            limits.check("pixels", self._decoder.width * self._decoder.height)
            packets = self._packets_of(container.demux(video))
            self._container = container.format.name.partition(",")[0]
            if containers.has_an_open_end(data) and len(packets) < video.frames:
                raise containers.cut_short(f"it has {len(packets):,} of the {video.frames:,} samples that it lists")
            if not packets:
                raise Skip("damaged", "the video has no frame that can be decoded")
            self._last_packet_is_whole = self._check_container(data, video.id)
            first_key = next((number for number, packet in enumerate(packets) if packet.is_keyframe), 0)
            self._packets = packets[first_key:]
            #: The packets that the container holds. Each is a frame or a field, and not each gives a picture.
            self.all_packets = len(packets)
            #: Those that aren't hidden by an edit list, and don't come before the first key frame.
            self.shown_packets = sum(not packet.is_discard for packet in self._packets)
            #: Something that a cut leaves behind, but that a sound recording may have too.
            self.doubt = self._sign_of_a_hole(data) or ("it begins between two key frames" if first_key else None)
            self.doubt = self.doubt or ("it is joined from pieces" if data != given else None)
            #: A pixel's width over its height, where the stream or its container states it.
            self.pixel_ratio = _fraction(video.sample_aspect_ratio)
            #: Frames in a second.
            self.rate = _fraction(video.average_rate) or _fraction(video.guessed_rate)
            self._time_base = _fraction(video.time_base)
            self._closing = stack.pop_all()

    def _check_container(self, data: bytes, stream_id: int) -> bool:
        """Raise `Skip` if the container shows a cut. Returns whether it vouches for the end of the last packet."""
        if self._container == "mpegts":
            return containers.check_transport_stream(data, stream_id)
        if self._container == "mpeg":
            containers.check_program_stream(data)
        elif self._container != _MP4:
            containers.check_bare_stream(data)
        return self._container == _MP4

    def _sign_of_a_hole(self, data: bytes) -> str | None:
        """What the numbers of its fragments or pictures show of any that are missing."""
        if self._container == _MP4:
            return "a movie fragment is missing" if containers.lacks_a_fragment(data) else None
        tests = {"h264": nal_units.frame_numbers_leap, "mpeg2video": nal_units.temporal_references_leap}
        leaps = tests.get(self._decoder.name)
        return "the numbers of its frames leap" if leaps and leaps(b"".join(map(bytes, self._packets))) else None

    def _packets_of(self, demuxed: Iterator[av.Packet]) -> list[av.Packet]:
        packets = []
        for packet in demuxed:
            if packet.size:
                packets.append(packet)
                self._limits.check("frames", (len(packets) - _MOST_UNSHOWN) // 2)
        return packets

    def seconds_of(self, picture: av.VideoFrame) -> float | None:
        """When a picture is shown, on the stream's own clock."""
        if picture.pts is None or self._time_base is None:
            return None
        return picture.pts * self._time_base.numerator / self._time_base.denominator

    def pictures(self) -> Iterator[av.VideoFrame]:
        """The pictures in the order in which they are shown. Raises `Skip` for damage, at the latest at the end."""
        times: list[int | None] = []
        with self._closing, _blaming_the_stream():
            for picture in self._decoded():
                if picture.is_corrupt:
                    raise Skip("damaged", f"the video is damaged or cut short, at its frame {len(times) + 1:,}")
                if not times:
                    fields = 2 if picture.interlaced_frame else 1
                    if (surely := self.shown_packets // fields) > self._limits.frames + _MOST_UNSHOWN:
                        self._limits.check("frames", surely)
                times.append(picture.pts)
                self._limits.check("frames", len(times))
                self._limits.check("pixels", picture.width * picture.height)
                yield picture
        if self._container != _MP4 and _times_leap(times):
            self.doubt = "the times of its frames leap"

    def _decoded(self) -> Iterator[av.VideoFrame]:
        decoder = self._decoder
        decoder.thread_count = 1
        decoder.options = {"err_detect": "explode"} if self._needs_a_strict_decoder() else {}
        if any(packet.is_corrupt for packet in self._packets):
            raise Skip("damaged", "the video is damaged or cut short: a packet lacks some of its bytes")
        for packet in self._packets[:-1]:
            yield from decoder.decode(packet)
        last_pictures = decoder.decode(self._packets[-1]) + decoder.decode(None)
        if not self._last_packet_is_whole and self._last_slice_is_cut(last_pictures):
            raise containers.cut_short("it ends within a frame")
        yield from last_pictures

    def _needs_a_strict_decoder(self) -> bool:
        """Whether the decoder is to stop at any fault, instead of only marking the pictures that it had to patch up.

        H.264's would then refuse an open first GOP. It gains only where no container shows that frames are missing.
        """
        if self._decoder.name != "h264":
            return True
        return self._container == "h264" and nal_units.has_idr_slice(bytes(self._packets[0]))

    def _last_slice_is_cut(self, last_pictures: list[av.VideoFrame]) -> bool:
        """Whether the last slice lacks its end. An arithmetic decoder then reads zeros, and need not notice.

        A whole slice ignores the bytes after it. So the last GOPs are decoded again, with other bytes there.
        """
        data = bytes(self._packets[-1]).rstrip(b"\0")
        if not nal_units.ends_with_a_slice(data, self._decoder.name):
            return False
        keys = [number for number, packet in enumerate(self._packets) if packet.is_keyframe]
        decoder: Any = av.CodecContext.create(self._decoder.name, "r")  # a strict one couldn't begin in an open GOP
        decoder.thread_count = 1
        decoder.extradata = self._decoder.extradata
        for packet in self._packets[keys[-2] if len(keys) > 1 else 0 : -1]:
            decoder.decode(packet)
        again = decoder.decode(av.Packet(data + _FILLER)) + decoder.decode(None)
        pairs = zip(reversed(last_pictures), reversed(again), strict=False)
        return not all(_are_equal(one, other) for one, other in pairs)


def lines_of(picture: av.VideoFrame, plane: int = 0) -> NDArray[np.unsignedinteger]:
    """A view of one plane of a picture, whose lines may have padding at their ends."""
    samples = picture.planes[plane]
    word = np.uint16 if picture.format.components[0].bits > 8 else np.uint8
    words = np.frombuffer(samples, word)  # type: ignore[call-overload]
    return words.reshape(samples.height, -1)


@contextmanager
def _blaming_the_stream() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise Skip("damaged", f"the video is damaged or cut short: {error.strerror}") from error


def _video_in(container: av.container.InputContainer) -> av.VideoStream:
    """The video track that a player shows: a default one, or else the largest. A cover picture is none."""
    tracks = [one for one in container.streams.video if one.codec_context is not None]
    tracks = [one for one in tracks if one.codec_context.name not in ("mjpeg", "png")]
    if not tracks:
        raise Skip("damaged", "its stream holds no video")
    defaults = [one for one in tracks if av.stream.Disposition.default in one.disposition]
    return max(defaults or tracks, key=lambda one: one.codec_context.width * one.codec_context.height)


def _fraction(ratio: Any) -> Fraction | None:
    """One of PyAV's ratios, whose type depends on its version; or None if it is unknown."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio and ratio.denominator else None


def _are_equal(one: av.VideoFrame, other: av.VideoFrame) -> bool:
    return all(
        np.array_equal(lines_of(one, number)[:, : plane.width], lines_of(other, number)[:, : plane.width])
        for number, plane in enumerate(one.planes)
    )


def _times_leap(times: list[int | None]) -> bool:
    """Whether evenly timed pictures lack one here and there, or end with a leap, as when a cut took the last B-frames.

    A longer gap before the end is a pause in the recording.
    """
    steps = np.diff(np.array(times, np.float64))
    steps = steps[np.isfinite(steps)]  # NaN where a time is unknown
    usual = np.median(steps) if steps.size else 0
    leaps = int(np.count_nonzero((steps > 1.5 * usual) | (steps <= 0)))
    has_pauses = bool((steps[:-_MOST_LEAPS] > 3.5 * usual).any())
    return 0 < leaps <= min(_MOST_LEAPS, len(steps) // 4) and not has_pauses
