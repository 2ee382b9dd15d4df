"""Finding inverted, rotated and outlying images.

Each thumbnail is compared with a sample of the images of the same modality, body part, view and laterality.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.arrays import Floats32, Rows

SMALLEST_GROUP = 20
_EXAMPLES = 192  # of a group, with which each of its images is compared
_FEW = 32  # one in so many examples may be odd in the same way, without making that usual
_CHUNK = 8192
_LEAST_GAIN = 0.1  # in correlation, from turning or inverting an image
_ALIKE = 0.8  # the correlation from which an image is like another
#: In robust standard deviations:
_UNUSUAL_GAIN = 3.0
_UNUSUAL_SHAPE = 3.0
_UNUSUAL_TONE = 6.0


class _Change(NamedTuple):
    """An inversion or a rotation that would correct an image, and the finding that it stands for."""

    finding: str
    mended: str  #: the start of a sentence
    turns: int  #: quarters, to the left
    sign: int

    def apply(self, shapes: Floats32) -> Floats32:
        return np.float32(self.sign) * np.rot90(shapes, self.turns, (1, 2))


_AS_IT_IS = _Change("", "", 0, 1)
_CHANGES = (
    _Change("inverted", "Its negative", 0, -1),
    _Change("turned", "Turned a quarter to the left, it", 1, 1),
    _Change("turned", "Turned upside down, it", 2, 1),
    _Change("turned", "Turned a quarter to the right, it", 3, 1),
)


class _Fit(NamedTuple):
    """How well each of some images correlates with the example images of its group."""

    usual: NDArray[np.float64]  #: with the nearer half. The odd examples are a minority, so they can't sway this
    nearest: NDArray[np.float64]  #: with the nearest, but for a few that may be as odd
    example: Rows  #: the nearest


class Oddity(NamedTuple):
    """An image that is inverted, rotated or an outlier within its group."""

    place: int
    finding: str
    score: float
    typical: int  #: the place of an image that shows what is usual
    why: str


def find_oddities(small: Floats32, series: Rows, name: str) -> Iterator[Oddity]:
    """Find the inverted, rotated and outlying images among the (N, S, S) thumbnails of a group.

    The thumbnails of one series must be adjacent, and in their order.
    """
    tones = np.stack([small.mean(axis=(1, 2)), small.std(axis=(1, 2))], axis=1)
    shapes = (small - tones[:, :1, None]) / (tones[:, 1:, None] * small.shape[1]).clip(1e-9)
    examples = _examples(series)
    fit = _fit(shapes, np.arange(len(shapes)), examples)
    changed = [*_unlike_their_group(shapes, examples, fit, name), *_unlike_their_neighbours(shapes, series)]
    found = {oddity.place: oddity for oddity in changed}
    yield from found.values()
    typical = int(examples[fit.usual[examples].argmax()])
    outliers = _outliers(shapes, np.log(tones + 0.01), series, fit.nearest, name)
    yield from (Oddity(place, "outlier", score, typical, why) for place, score, why in outliers if place not in found)


def _unlike_their_group(shapes: Floats32, examples: Rows, fit: _Fit, name: str) -> Iterator[Oddity]:
    """Find the images that would match their group if they were inverted or rotated.

    Where a group has all poses, as limbs do, the correlation must improve by more.
    """
    candidates = np.flatnonzero(fit.usual < np.median(fit.usual))
    fits = [_fit(shapes, candidates, examples, change) for change in _CHANGES]
    gains = np.array([changed_fit.usual - fit.usual[candidates] for changed_fit in fits])
    least_nearness = max(min(float(np.quantile(fit.nearest, 0.1)), _ALIKE) - 0.15, 0.5)  # else it is an outlier at most
    for changed_fit, gain, change in zip(fits, gains, _CHANGES, strict=True):
        usual_gains = _fit(shapes, examples, examples, change).usual - fit.usual[examples]
        least = max(np.median(usual_gains) + _UNUSUAL_GAIN * _spread(usual_gains), _LEAST_GAIN)
        gain[(gain < least) | (changed_fit.nearest < least_nearness)] = 0
    for number in np.flatnonzero(gains.any(axis=0)).tolist():
        best = int(gains[:, number].argmax())
        place = int(candidates[number])
        then, now = fits[best].usual[number], fit.usual[place]
        why = f"{_CHANGES[best].mended} correlates at {then:.2f} with most {name} images; as it is, at {now:.2f}."
        yield Oddity(place, _CHANGES[best].finding, then - now, int(fits[best].example[number]), why)


def _unlike_their_neighbours(shapes: Floats32, series: Rows) -> Iterator[Oddity]:
    """Find the slices that would match their neighbours if inverted or rotated, however unusual their anatomy is."""
    places = np.flatnonzero(np.bincount(series)[series] > 2)
    for chunk in np.array_split(places, len(places) // _CHUNK + 1):
        beside = chunk[:, None] + np.array([-1, 1, -2, 2])
        is_there = (beside >= 0) & (beside < len(series)) & (series[beside % len(series)] == series[chunk, None])
        mean = np.einsum("nk,nkij->nij", is_there / is_there.sum(axis=1, keepdims=True), shapes[beside % len(series)])
        now, *thens = (np.einsum("nij,nij->n", change.apply(shapes[chunk]), mean) for change in (_AS_IT_IS, *_CHANGES))
        then = np.max(thens, axis=0)
        agree = np.linalg.norm(mean, axis=(1, 2)) > _ALIKE  # as slices that lie far apart don't
        for number in np.flatnonzero(agree & (then > 0.5) & (then - now > 2 * _LEAST_GAIN)).tolist():
            change = _CHANGES[np.argmax([values[number] for values in thens])]
            why = f"{change.mended} correlates at {then[number]:.2f} with the slices beside it; "
            why += f"as it is, at {now[number]:.2f}."
            neighbour = int(beside[number, is_there[number].argmax()])
            yield Oddity(int(chunk[number]), change.finding, then[number] - now[number], neighbour, why)


def _outliers(
    shapes: Floats32, tones: Floats32, series: Rows, nearest: NDArray, name: str
) -> Iterator[tuple[int, float, str]]:
    """Yield the position, score and reason of each image that resembles no others. `tones` are logarithms."""
    distances = np.log(1.01 - nearest.clip(max=1))
    of_shape = (distances - np.median(distances)) / max(_spread(distances), 0.3) * (nearest < _ALIKE)
    of_tone = (tones - np.median(tones, axis=0)) / np.maximum(_spread(tones), 0.05)
    strengths = np.column_stack([of_shape / _UNUSUAL_SHAPE, np.abs(of_tone) / _UNUSUAL_TONE])
    usual = np.median(nearest)
    for place in np.flatnonzero((strengths.max(axis=1) > 1) & ~_are_like_a_neighbour(shapes, tones, series)).tolist():
        brightness, contrast = of_tone[place]
        reasons = (
            f"It is unlike the {name} images: it correlates at {nearest[place]:.2f} with even the nearer ones, "
            f"where {usual:.2f} is usual.",
            f"It is far {'brighter' if brightness > 0 else 'darker'} than the other {name} images.",
            f"It has far {'more' if contrast > 0 else 'less'} contrast than the other {name} images.",
        )
        yield place, float(strengths[place].max()), reasons[(strengths[place] > 1).argmax()]


def _examples(series: Rows) -> Rows:
    """Sample a group's example images, one from each series in turn, so that a long series doesn't dominate."""
    shuffled = np.random.default_rng(0).permutation(len(series))
    by_series = shuffled[np.argsort(series[shuffled], kind="stable")]
    turns = np.empty(len(series), np.int64)
    turns[by_series] = np.arange(len(series)) - np.searchsorted(series[by_series], series[by_series])
    return shuffled[np.argsort(turns[shuffled], kind="stable")[:_EXAMPLES]]


def _fit(shapes: Floats32, places: Rows, examples: Rows, change: _Change = _AS_IT_IS) -> _Fit:
    """Correlate the images at `places` with the example images, after applying a change to them."""
    targets = shapes[examples].reshape(len(examples), -1)
    fit = _Fit(np.empty(len(places)), np.empty(len(places)), np.empty(len(places), np.int64))
    for start in range(0, len(places), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        correlations = change.apply(shapes[places[chunk]]).reshape(-1, targets.shape[1]) @ targets.T
        correlations[places[chunk, None] == examples] = -1
        fit.example[chunk] = examples[correlations.argmax(axis=1)]
        correlations.sort(axis=1)
        fit.usual[chunk] = correlations[:, -len(examples) // 2 :].mean(axis=1)
        fit.nearest[chunk] = correlations[:, -1 - len(examples) // _FEW]
    return fit


def _spread(values: NDArray) -> NDArray:
    """A robust standard deviation, from the median absolute deviation."""
    return 1.4826 * np.median(np.abs(values - np.median(values, axis=0)), axis=0)


def _are_like_a_neighbour(shapes: Floats32, tones: Floats32, series: Rows) -> NDArray[np.bool_]:
    """Which slices continue the one before or after them, as those at the top of a skull do."""
    is_alike = (series[1:] == series[:-1]) & (np.einsum("nij,nij->n", shapes[1:], shapes[:-1]) > _ALIKE - 0.1)
    is_alike &= (np.abs(tones[1:] - tones[:-1]) < np.log(2)).all(axis=1)
    return np.append(is_alike, False) | np.append(False, is_alike)
