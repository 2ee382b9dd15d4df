"""Colour samples whose Photometric Interpretation is left over from a compression that was undone.

A label such as YBR_FULL_422 can't be true of three samples for each pixel. Some programs leave it on the YBR that they
decompress, and others on the RGB that they make of that. Only the samples tell which.
"""

import numpy as np
from numpy.typing import NDArray

from dicomprep.pixels.frame import Frame
from dicomprep.readers.decode.layout import Decoded

#: From Y, Cb and Cr to R, G and B, with the chroma about 0 (PS3.3 C.7.6.3.1.2).
_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]], np.float32)
_TO_CHROMA = np.linalg.inv(_TO_RGB)[1:]
_MOST_ROWS = 64  # that are looked at
#: Lossy YBR overshoots the range of RGB at vivid edges. It doesn't do so by this much of it, in this share of a frame.
_FAR_OUTSIDE = 0.25
_OFTEN = 0.05
_LEVEL = 1 / 1024  # of the range; a variation below it is rounding


class ColourLabel:
    """Decides whether a file's samples are RGB by the first frame that tells, so that all are read alike."""

    def __init__(self, repairs: set[str]) -> None:
        self._repairs = repairs
        self._is_rgb: bool | None = None

    def checked(self, decoded: Decoded) -> Decoded:
        """The samples under their true label."""
        if decoded.words.ndim != 3 or not decoded.photometric.endswith(("422", "420")):
            return decoded
        if self._is_rgb is None and not decoded.words.any():  # it is blank, and as YBR it would be green
            return decoded._replace(photometric="RGB")
        if self._is_rgb is None:
            rows = decoded.words[:: -(-len(decoded.words) // _MOST_ROWS)]
            self._is_rgb = _looks_like_rgb(Frame(rows, decoded.bits).stored() / np.float32(2**decoded.bits))
        if self._is_rgb is None:
            self._repairs.add(f"PhotometricInterpretation is {decoded.photometric}, but a frame could be YBR or RGB")
        if not self._is_rgb:
            return decoded
        self._repairs.add(f"PhotometricInterpretation is {decoded.photometric}, but the samples are RGB")
        return decoded._replace(photometric="RGB")


def _looks_like_rgb(samples: NDArray[np.floating]) -> bool | None:
    """Whether (H, W, 3) samples from 0 to 1 are no colours as YBR, or have a much steadier chroma as RGB.

    Pixels of three zeros don't count, since anonymisers blank text with those in either. Where neither fits
    much better, it is None.
    """
    counts = np.asarray(samples.any(axis=-1))
    if not counts.any():
        return None
    paired = counts.size // 2 * 2
    pairs = samples.reshape(-1, 3)[:paired].reshape(-1, 2, 3)[counts.ravel()[:paired].reshape(-1, 2).all(axis=1)]
    differ = (pairs[:, 0] != pairs[:, 1]).any(axis=0)
    if differ.tolist() == [True, False, False]:  # each two pixels still share their chroma
        return False
    as_ybr = (samples[counts] - np.array([0, 0.5, 0.5], np.float32)) @ _TO_RGB.T
    if (np.abs(as_ybr - 0.5) > 0.5 + _FAR_OUTSIDE).any(axis=-1).mean() > _OFTEN:
        return True
    samples = np.where(counts[..., None], samples, np.nan)
    as_rgb = _variation(samples @ _TO_CHROMA.T)
    as_is = _variation(samples[..., 1:])
    return as_rgb < as_is if max(as_rgb, as_is) > 2 * min(as_rgb, as_is) + _LEVEL else None


def _variation(chroma: NDArray[np.floating]) -> float:
    """The mean difference between pixels that lie an eighth of the frame apart, which noise doesn't rule."""
    down, across = (max(side // 8, 1) for side in chroma.shape[:2])
    differences = [chroma[down:] - chroma[:-down], chroma[:, across:] - chroma[:, :-across]]
    known = np.concatenate([np.abs(part[np.isfinite(part)]) for part in differences])
    return float(known.mean()) if known.size else 0.0
