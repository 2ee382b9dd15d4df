"""Video as pixel data (PS3.5 8.2.5 to 8.2.11). Where the stream and the header differ, the stream decides."""

import math
from dataclasses import replace

import av
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

from dicomprep.errors import Skip
from dicomprep.glossary import Record
from dicomprep.limits import Limits
from dicomprep.pixels.frame import Frame
from dicomprep.pixels.luma import to_full_range
from dicomprep.readers.decode.clip import Clip, lines_of
from dicomprep.readers.decode.containers import cut_short
from dicomprep.readers.decode.layout import Decoded, PixelLayout
from dicomprep.readers.decode.pixel_data import PixelData, ToFrame
from dicomprep.readers.dicom.header import Header
from dicomprep.readers.dicom.place import Spacing, positive_pair
from dicomprep.recipe import Recipe
from dicomprep.space.geometry import Turn

#: The shapes of a whole picture that MPEG-2 names (ISO/IEC 13818-2 table 6-3).
_DISPLAY_RATIOS = (4 / 3, 16 / 9, 2.21)
_RATIO_TOLERANCE = 0.01
#: A picture is coded in blocks of at most this side, so it may be larger than its header says by less than that.
_LARGEST_BLOCK = 64


class VideoPixels(PixelData):
    """One stream that holds all frames. To go back, it is decoded from its start again.

    Only decoding tells how many frames there are. So `frame` decodes on to the next one that the recipe keeps, and
    `frames` is exact once there is no other.

    Args:
        stream: Its bytes.
        is_delimited: Whether the file marks the end of its fragments.
        header: The file's header, to whose repairs any are added.
        layout: What the header says of each frame.
        declared: The header's Number of Frames, if it has one.
        limits: Bounds on the size and the number of frames.
    """

    lossy = True
    is_one_stream = True

    def __init__(
        self,
        stream: bytes,
        is_delimited: bool,
        header: Header,
        layout: PixelLayout,
        declared: int | None,
        limits: Limits,
    ) -> None:
        self._stream = stream
        self._layout = layout
        self._declared = declared
        self._limits = limits
        self._repairs = header.repairs
        self._doubt = None if is_delimited else "its fragments lack their closing delimiter"
        label = (header.text("PhotometricInterpretation") or "").upper()
        self._grey_label = label if label in ("MONOCHROME1", "MONOCHROME2") else None  # even beside three samples
        self._repairs.discard(f"PhotometricInterpretation is {self._grey_label}, taken as RGB")
        self._reformatter = VideoReformatter()
        self._time: float | None = None  # of the last frame, in milliseconds since the first
        first = self._rewind()
        self._is_interlaced = first.interlaced_frame
        has_fields = self._is_interlaced and self._clip.shown_packets == 2 * (declared or 0)
        self.frames = max(self._clip.shown_packets // (2 if has_fields else 1), 1)
        self._start = self._clip.seconds_of(first)
        self._size = first.width, first.height
        self._turn = _turn_of(first)
        self._shape = self._size if self._turn.transposed else self._size[::-1]  # as it is shown
        self._aspect = self._pixel_aspect(positive_pair(header.numbers("PixelAspectRatio")))
        if self._shape != (layout.rows, layout.columns):
            self._repairs.add("Rows and Columns are taken as {} and {} from the video".format(*self._shape))

    def _rewind(self) -> av.VideoFrame:
        """Begin a pass through the stream, and return its first picture."""
        self._clip = Clip(self._stream, self._limits)
        self._pictures = self._clip.pictures()
        self._number = 0  # of `_picture`
        self._picture = next(self._pictures, None)  # None after the last
        if self._picture is None:
            raise Skip("damaged", "the video has no frame that can be decoded")
        return self._picture

    def _advance(self, index: int) -> av.VideoFrame | None:
        """Decode up to a picture, and return it. If the stream ends first, its frames have been counted."""
        if index < self._number:
            self._rewind()
        while self._picture is not None and self._number < index:
            self._picture = next(self._pictures, None)
            self._number += 1
        if self._picture is None:
            self._settle_count()
        else:
            self.frames = max(self.frames, index + 1)
        return self._picture

    def _settle_count(self) -> None:
        """Take the number of frames from the decoder. A higher one in the header only confirms a sign of a cut."""
        self.frames = self._number
        declared = self._declared or 0
        if doubt := self._doubt or self._clip.doubt:
            fields = 2 if self._is_interlaced and self._clip.shown_packets >= 2 * self.frames - 1 else 1
            if self._clip.all_packets // fields < declared:
                raise cut_short(f"{doubt}, and it has {self.frames:,} of {declared:,} frames")
            self._repairs.add(f"the video may be incomplete: {doubt}")
        if self.frames != declared:
            error = "too low" if declared < self.frames else "too high"
            self._repairs.add(f"NumberOfFrames is {error}, taken as {self.frames} from the video")

    def frame(self, index: int, recipe: Recipe, to_frame: ToFrame) -> Frame:
        picture = self._advance(index)
        if picture is None:
            raise Skip("damaged", f"the video has {self.frames:,} frames, and none with the number {index + 1:,}")
        seconds = self._clip.seconds_of(picture)
        if seconds is not None and self._start is not None:
            self._time = 1000 * (seconds - self._start)
        else:
            self._time = float(1000 * index / self._clip.rate) if self._clip.rate else None
        if (picture.width, picture.height) != self._size:
            self._repairs.add("the video changes its size, and is scaled to that of its first frame")
            picture = picture.reformat(*self._size, interpolation="BICUBIC")
        # Looking ahead settles `frames`. Later, it would push this frame's samples out of the CPU's caches.
        self._advance(index + recipe.every)
        frame = to_frame(self._grey(picture, self._grey_label) if self._grey_label else self._colour(picture))
        spacing = self._fitted(frame.spacing)
        aspect = spacing[0] / spacing[1] if spacing else self._aspect
        words = self._turn.apply(frame.words)
        return replace(frame, words=words, spacing=spacing, aspect=aspect if 1e-3 <= aspect <= 1e3 else 1.0)

    def _colour(self, picture: av.VideoFrame) -> Decoded:
        is_deep = picture.format.components[0].bits > 8
        rgb = self._reformatter.reformat(picture, format="rgb48le" if is_deep else "rgb24", threads=1)
        return Decoded(rgb.to_ndarray(), 16 if is_deep else 8, False, "RGB")

    def _grey(self, picture: av.VideoFrame, label: str) -> Decoded:
        """The luma as stored values: over the range of the header's Bits Stored, to which its windows refer."""
        form = picture.format
        depth = form.components[0].bits
        # FFmpeg shows a stream without chroma planes in full range, whatever it is marked as.
        is_full = picture.color_range == ColorRange.JPEG or form.is_rgb or len(form.components) == 1
        black, white = (0, (1 << depth) - 1) if is_full else (16 << depth - 8, 235 << depth - 8)
        bits = min(self._layout.bits, 16)
        if bits != depth:
            self._repairs.add(f"the video has {depth} bits, which are scaled to the {bits} of BitsStored")
        words = to_full_range(lines_of(picture), picture.width, black, white, bits)
        return Decoded(words, bits, False, label)

    def _pixel_aspect(self, stated: Spacing | None) -> float:
        """A shown pixel's height over its width. The header's `stated` ratio counts only if the stream has none."""
        if ratio := self._clip.pixel_ratio:
            aspect = float(ratio if self._turn.transposed else 1 / ratio)
        elif stated and not self._is_display_ratio(stated[0] / stated[1]):
            height, width = self._fitted(stated) or (1, 1)
            return height / width
        else:
            aspect = 1.0
        if stated and not math.isclose(stated[0] / stated[1], aspect, rel_tol=_RATIO_TOLERANCE):
            self._repairs.add("PixelAspectRatio is not that of the video's pixels")
        return aspect

    def _is_display_ratio(self, ratio: float) -> bool:
        """Whether a ratio is the width of the whole picture over its height, as some writers mistake it to be."""
        ratios = (*_DISPLAY_RATIOS, self._layout.columns / self._layout.rows)
        return any(math.isclose(ratio, known, rel_tol=_RATIO_TOLERANCE) for known in ratios)

    def _fitted(self, spacing: Spacing | None) -> Spacing | None:
        """The header's spacing for the frame as it is shown; or None if it is for a picture of another size."""
        stated = self._layout.rows, self._layout.columns
        misfit_as_shown = max(abs(side - own) for side, own in zip(stated, self._shape, strict=True))
        misfit_as_coded = max(abs(side - own) for side, own in zip(stated, self._size[::-1], strict=True))
        if spacing is None or min(misfit_as_shown, misfit_as_coded) >= min(_LARGEST_BLOCK, min(stated) / 2):
            return None
        return spacing if misfit_as_shown <= misfit_as_coded else (spacing[1], spacing[0])

    def describe(self, record: Record) -> None:
        record["source_height"], record["source_width"] = self._shape
        if record["spacing_y"]:
            spacing = self._fitted((record["spacing_y"], record["spacing_x"]))
            record["spacing_y"], record["spacing_x"] = spacing or (None, None)
        if self.frames > 1 and record["frame_time"] is None:
            record["frame_time"] = self._time


def _turn_of(picture: av.VideoFrame) -> Turn:
    """The turn of a picture's display matrix, which takes (x, y) to (a x + c y, b x + d y) (ISO/IEC 14496-12 6.2.2)."""
    matrix = picture.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Turn()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if a * d == b * c:  # as where a writer left it empty
        return Turn()
    straight = abs(a) + abs(d)
    crossed = abs(b) + abs(c)
    if min(straight, crossed) > _RATIO_TOLERANCE * max(straight, crossed):
        raise Skip("unsupported", "the video is to be shown at an angle that is no quarter turn")
    return Turn(b < 0, c < 0, True) if crossed > straight else Turn(a < 0, d < 0)
