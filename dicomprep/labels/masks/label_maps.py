"""Label maps in NIfTI, NRRD and MetaImage files. They have no UIDs, so only their grids and names tell their series."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dicomprep.labels.classes import Classes
from dicomprep.labels.keys import spell
from dicomprep.labels.masks.canvas import Canvas
from dicomprep.labels.masks.catalogue import Catalogue, Misfit, OfOtherRows, PlacedStack
from dicomprep.readers.volumes import VolumeImage
from dicomprep.space import raster
from dicomprep.space.patient import Floats, source_placement
from dicomprep.space.raster import Mask

_MOST_LABELS = 400
_IDS = ("series_uid", "study_uid", "patient_id")
_ON_GRID = 0.05  # of a voxel


def labels_in(values: NDArray, most: int) -> list[int]:
    """The values of a label map other than 0."""
    found = np.unique(values[values != 0])
    if len(found) > most or (found != np.round(found)).any():
        raise Misfit(f"it is no label map: it has {len(found):,} different values, from {found[0]:g} to {found[-1]:g}")
    return [int(value) for value in found]


def read_label_map(image: VolumeImage, name: Path, catalogue: Catalogue, classes: Classes, notes: list[str]) -> Canvas:
    """Draw the chosen values. `name` is the part of the file's path that may say whose it is."""
    affine = image.affine
    if affine is None:
        raise Misfit("it has two dimensions, and so no place in the patient; save it as PNG")
    stacks = _own_stacks(catalogue, affine, image.volumes.shape[1:4], name)
    canvas = Canvas()
    canvas.names_its_patient = _names_of(stacks[0], name.as_posix()) > 0
    if not canvas.names_its_patient and not _shares_grid(stacks[0], affine) and catalogue.whole is catalogue:
        notes.append(f"it is put on the series of {stacks[0].first['path']} by overlap alone, so check that")
    for stack in stacks:
        canvas.annotate(stack.records)
    found = drawn = False
    for title, alias, voxels in _structures(image):
        if (names := classes.of(title, alias, spell("stem", name.name))) and voxels.any():
            found = True
            for stack in stacks:
                drawn |= stack.draw_voxels(canvas, names, voxels, affine)
            if _reaches_outside(voxels, affine, stacks):
                notes.append(f"part of {title!r} lies outside its images")
    if found and not drawn:
        raise Misfit("it lies outside its images")
    return canvas


def _structures(image: VolumeImage) -> Iterator[tuple[str, str, Mask]]:
    """Each one's name, the name that 3D Slicer gave it, and its voxels."""
    about = image.metadata
    segments = [key.removesuffix("_LabelValue") for key in about if key.endswith("_LabelValue")]
    titles = {(about.get(f"{s}_Layer", "0"), about[f"{s}_LabelValue"]): about.get(f"{s}_Name", "") for s in segments}
    layers = [volume[..., component] for volume in image.volumes for component in range(volume.shape[-1])]
    for number, layer in enumerate(layers):
        values = labels_in(layer, _MOST_LABELS)
        if len(layers) == 1:
            yield from ((str(value), titles.get(("0", str(value)), ""), layer == value) for value in values)
        elif titles:  # in different layers, one value stands for different segments
            named = ((titles.get((str(number), str(value)), str(value)), value) for value in values)
            yield from ((title, "", layer == value) for title, value in named)
        elif len(values) <= 1:
            yield str(number + 1), "", layer != 0
        else:
            raise Misfit("it has several volumes, but they are not one mask each")


def _own_stacks(catalogue: Catalogue, affine: Floats, shape: tuple[int, ...], name: Path) -> list[PlacedStack]:
    """The stacks that a file is drawn on."""
    roots = catalogue.cache.sources
    stacks = _narrowed(catalogue.whole.stacks, roots, affine, shape, name)
    if catalogue.whole is not catalogue:
        patients = {stack.first["patient_id"] for stack in stacks}
        if not (chosen := [stack for stack in catalogue.stacks if stack.first["patient_id"] in patients]):
            raise OfOtherRows(stacks[0].first["path"])
        stacks = _narrowed(chosen, roots, affine, shape, name)
    if other := next((stack for stack in stacks if stack.frame != stacks[0].frame), None):
        raise Misfit(
            f"it fits several series, such as those of {stacks[0].first['path']} and {other.first['path']}; name it "
            "after its Patient ID, its series' UID or its series' folder, or choose with rows="
        )
    return stacks


def _narrowed(
    stacks: list[PlacedStack], roots: Sequence[str], affine: Floats, shape: tuple[int, ...], name: Path
) -> list[PlacedStack]:
    """Narrow some stacks down: by IDs in the name, by the grid, and last by folders' names."""
    text = name.as_posix()
    for column in _IDS:
        stacks = [stack for stack in stacks if _mentions(text, stack.first[column], 3)] or stacks
    if not stacks:
        raise Misfit("it matches no series: no image of the cache has a place in the patient")
    corners = raster.corners(affine, shape)
    stacks = [stack for stack in stacks if stack.overlaps(corners)]
    if not stacks:
        raise Misfit("it matches no series: it lies outside the images")
    stacks = [stack for stack in stacks if _shares_grid(stack, affine)] or stacks
    scores = [_names_of(stack, text) + _mentions(text, Path(roots[stack.first["source"]]).name, 1) for stack in stacks]
    best = max(scores)
    return [stack for stack, score in zip(stacks, scores, strict=True) if score == best]


def _names_of(stack: PlacedStack, text: str) -> int:
    """How many of a stack's IDs and folders, and its file's stem, a path mentions."""
    first = stack.first
    words = [*set(Path(first["path"]).parts[:-1]), spell("stem", first["path"]), *(first[column] for column in _IDS)]
    return sum(_mentions(text, word, 1) for word in words)


def _mentions(text: str, word: str | None, shortest: int) -> bool:
    """Whether a word stands by itself in a path. One UID that begins another doesn't."""
    if not word or len(word) < shortest or word not in text:
        return False
    return bool(re.search(rf"(?<![^\W_])(?<!\d\.){re.escape(word)}(?![^\W_]|\.\d)", text))


def _shares_grid(stack: PlacedStack, affine: Floats) -> bool:
    """Whether the stack's pixel centres are centres of voxels, with neighbours next to each other."""
    centres = [
        source_placement(r).to_patient([(0.5, 0.5), (1.5, 0.5), (0.5, 1.5)]) for r in (stack.first, stack.records[-1])
    ]
    indices = (np.array(centres) - affine[:3, 3]) @ np.linalg.inv(affine[:3, :3]).T
    steps = np.abs(indices[0, 1:] - indices[0, 0]).sum(axis=1)
    return bool(np.abs(indices - indices.round()).max() < _ON_GRID and np.allclose(steps, 1, atol=1e-3))


def _reaches_outside(voxels: Mask, affine: Floats, stacks: list[PlacedStack]) -> bool:
    points = np.argwhere(voxels)[:, ::-1] @ affine[:3, :3].T + affine[:3, 3]
    slack = np.abs(affine[:3, :3]).max() / 2
    inside = (((points > s.bounds[0] - slack) & (points < s.bounds[1] + slack)).all(axis=1) for s in stacks)
    return not np.logical_or.reduce(list(inside)).all()
