"""Copies and near-copies among the images of a cache.

Near-copies are found without comparing all pairs. Random cuts sort the images into small groups by a coarse signature,
again and again. Each image is then aligned with the few that came nearest to it, and their fine detail decides.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.arrays import Floats32, Rows
from dicomprep.pipeline.progress import Progress
from dicomprep.quality import alignment
from dicomprep.quality.image_groups import ImageGroups
from dicomprep.quality.thumbnails import Thumbnails

_FREQUENCIES = 10  # of a signature; higher ones don't survive a crop
_SAMPLES = 2000  # from which the cache's own discriminant is learnt
_DIMENSIONS = 48
_TREES = 16
_LEAF = 512  # images that are all compared with each other
_PAIRS = 20_000  # that are aligned in any case, so that a small cache tries several partners for each image
_MOST_PARTNERS = 4
#: Different chests reach 0.75, also of one patient. Copies that were cropped, shaded and compressed lie above 0.9.
_LEAST_LIKENESS = 0.85


class CopyPair(NamedTuple):
    """An image and the earlier image that it duplicates, as positions among the audited rows, with their similarity."""

    later: int
    earlier: int
    score: float


def exact_copies(checksums: NDArray[np.uint64], groups: ImageGroups) -> list[CopyPair]:
    """Pair each image with the first one that has identical pixels.

    Images of one family are paired only if they are at the same position in it and come from different files.
    """
    order = np.argsort(checksums, kind="stable")
    ordered = checksums[order]
    pairs = []
    for checksum in np.unique(ordered[1:][ordered[1:] == ordered[:-1]]):
        first, *others = order[ordered.searchsorted(checksum) : ordered.searchsorted(checksum, "right")].tolist()
        for later in others:
            is_sent_again = groups.places[later] == groups.places[first] and groups.files[later] != groups.files[first]
            if groups.families[later] != groups.families[first] or is_sent_again:
                pairs.append(CopyPair(later, first, 1.0))
    return pairs


def near_copies(
    small: Floats32, places: Rows, rows: Rows, groups: ImageGroups, thumbnails: Thumbnails, progress: Progress
) -> list[CopyPair]:
    """Find near-duplicates among the images at `places`, of which no two may have identical pixels.

    `places` are positions in `rows`, and `small` has a thumbnail for each of `rows`.
    """
    signatures = _signatures(small[places]) @ _steadying(rows[places], small.shape[1], thumbnails)
    partners = _nearest(signatures, groups.families[places], progress)
    queries = np.arange(len(places)).repeat(partners.shape[1])
    candidates = np.unique(np.sort(np.stack([queries, partners.ravel()], axis=1)[partners.ravel() >= 0]), axis=0)
    earlier, later = places[candidates.T]

    def compare(chunk: slice) -> Floats32:
        return alignment.likeness(*(thumbnails.of(rows[ends[chunk]], alignment.SIDE) for ends in (earlier, later)))

    scores = np.zeros(len(later), np.float32)
    progress.start("Aligning", len(later))
    for chunk, found in thumbnails.in_chunks(compare, len(later)):
        scores[chunk] = found
        progress.advance(len(found), len(found))
    best: dict[tuple[int, int], CopyPair] = {}  # of the slices of a copied series, only the most alike
    for place in np.argsort(scores)[(scores < _LEAST_LIKENESS).sum() :].tolist():
        pair = CopyPair(int(later[place]), int(earlier[place]), float(scores[place]))
        best[pair.later, int(groups.families[pair.earlier])] = pair
    return list(best.values())


def _signatures(small: Floats32) -> Floats32:
    """A unit vector for each thumbnail: its low spatial frequencies, with the edges faded, at about equal strength."""
    side = small.shape[1]
    angles = np.pi * (np.arange(side) + 0.5) / side
    waves = np.cos(np.arange(_FREQUENCIES)[:, None] * angles) * np.sin(angles)
    frequencies = np.hypot(*np.mgrid[:_FREQUENCIES, :_FREQUENCIES]).ravel()
    basis = (np.kron(waves, waves) * frequencies[:, None])[(frequencies > 0) & (frequencies < _FREQUENCIES)]
    basis -= basis.mean(axis=1, keepdims=True)  # so that brightness doesn't count
    signatures = small.reshape(len(small), side * side) @ basis.T.astype(np.float32)
    return signatures / np.linalg.norm(signatures, axis=1, keepdims=True).clip(1e-12)


def _steadying(rows: Rows, side: int, thumbnails: Thumbnails) -> Floats32:
    """A projection of signatures that keeps images apart, but is insensitive to cropping and windowing.

    It is a linear discriminant, learnt from some of the images and altered copies of them.
    """
    rng = np.random.default_rng(0)
    drawn = rng.choice(rows, _SAMPLES)
    crops = rng.uniform(0, 0.05, (_SAMPLES, 4))
    gammas = rng.uniform(0.7, 1.4, (_SAMPLES, 1, 1)).astype(np.float32)

    def both(chunk: slice) -> Floats32:
        altered = thumbnails.of(drawn[chunk], side, crops[chunk]) ** gammas[chunk]
        return np.stack([_signatures(thumbnails.of(drawn[chunk], side)), _signatures(altered)])

    plain, altered = np.concatenate([made for _, made in thumbnails.in_chunks(both, _SAMPLES)], axis=1)
    variances, axes = np.linalg.eigh((altered - plain).T @ (altered - plain))
    whitening = axes / np.sqrt(variances.clip(0) + 0.05 * variances.mean() + 1e-9)
    principal_axes = np.linalg.eigh(np.cov(plain @ whitening, rowvar=False))[1][:, -_DIMENSIONS:]
    return (whitening @ principal_axes).astype(np.float32)


def _nearest(signatures: Floats32, families: Rows, progress: Progress) -> Rows:
    """The approximate nearest neighbours of each signature among other families, padded with -1."""
    count = len(signatures)
    signatures = signatures - signatures.mean(axis=0)
    signatures /= np.linalg.norm(signatures, axis=1, keepdims=True).clip(1e-12)
    wanted = min(max(_PAIRS // max(count, 1), 1), _MOST_PARTNERS)
    partners = np.full((count, wanted), -1)
    nearness = np.full((count, wanted), -np.inf, np.float32)
    trees = _TREES if count > _LEAF else 1
    rng = np.random.default_rng(0)
    progress.start("Searching", trees * count)
    for _ in range(trees):
        for leaf in _leaves(signatures, np.arange(count), rng):
            members = np.arange(len(leaf))
            products = signatures[leaf] @ np.ascontiguousarray(signatures[leaf].T)
            products[families[leaf, None] == families[leaf]] = -np.inf
            for _ in range(wanted):
                best = products.argmax(axis=1)
                worst = nearness[leaf].argmin(axis=1)
                is_new = (products[members, best] > nearness[leaf, worst]) & (partners[leaf] != leaf[best, None]).all(
                    axis=1
                )
                partners[leaf[is_new], worst[is_new]] = leaf[best[is_new]]
                nearness[leaf[is_new], worst[is_new]] = products[members, best][is_new]
                products[members, best] = -np.inf
            progress.advance(len(leaf), len(leaf))
    return partners


def _leaves(signatures: Floats32, places: Rows, rng: np.random.Generator) -> Iterator[Rows]:
    """Yield the leaves of a random projection tree over `places`.

    Each node is halved across the line between two of its images, until the parts are small.
    """
    if len(places) <= _LEAF:
        if len(places):
            yield places
        return
    one, other = signatures[rng.choice(places, 2, replace=False)]
    order = np.argpartition(signatures[places] @ (one - other), len(places) // 2)
    for half in np.split(places[order], [len(places) // 2]):
        yield from _leaves(signatures, half, rng)
