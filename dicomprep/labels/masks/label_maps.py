"""Label maps in NIfTI, NRRD and MetaImage files, and the names that 3D Slicer gives their values."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dicomprep.labels.masks.mask_file import Choose, Grid, MaskFile, NotItsMask, Structure, Voxels
from dicomprep.labels.match import NotAMask, PlacementError
from dicomprep.readers.volume_files import VolumeImage

_MOST_LABELS = 400
_NEARLY_WHOLE = 1e-3  # as a scale factor leaves a label


class LabelMapFile(MaskFile):
    """A volume in which each structure has a value."""

    by_value = True

    def __init__(self, image: VolumeImage) -> None:
        if image.axes < 3:
            raise PlacementError("it has two dimensions, and so no place in the patient; save it as PNG")
        self._image = image
        super().__init__()
        self.grid = Grid(image.affine, image.shape)

    def drawings(self, choose: Choose, phases: int) -> Iterator[Voxels]:
        """Several volumes are phases if the images have as many, and else layers."""
        about = self._image.metadata
        segments = [key.removesuffix("_LabelValue") for key in about if key.endswith("_LabelValue")]
        titles = {
            (about.get(f"{s}_Layer", "0"), about[f"{s}_LabelValue"]): about.get(f"{s}_Name", "") for s in segments
        }
        volumes = self._image.volumes
        in_phases = len(volumes) == phases > 1
        if phases > 1 and len(volumes) not in (1, phases):
            raise PlacementError(f"it has {len(volumes)} volumes, where its images have {phases} phases")
        for phase, of_phase in enumerate(volumes[:, None] if in_phases else [volumes]):
            layers = [volume[..., component] for volume in of_phase for component in range(volume.shape[-1])]
            for number, layer in enumerate(layers):
                labels, values = whole_labels(layer, _MOST_LABELS)
                named = {value: title for (place, value), title in titles.items() if place == str(number)}
                for structure, value in _structures(values, named, number, len(layers), bool(titles)):
                    if choose(structure) and value in values:
                        yield Voxels(structure, labels == value, self._image.affine, phase if in_phases else None)


def _structures(
    values: list[int], titles: dict[str, str], layer: int, layers: int, from_slicer: bool
) -> list[tuple[Structure, int]]:
    """The structures of one layer, each with its value."""
    listed = sorted({*values, *(int(value) for value in titles if value.isdecimal())})
    if layers == 1:
        return [(Structure(str(v), (titles[str(v)],) if titles.get(str(v)) else ()), v) for v in listed]
    if from_slicer:  # in different layers, one value stands for different segments
        return [(Structure(titles.get(str(value), str(value)), number=layer), value) for value in listed]
    if len(values) > 1:
        raise PlacementError("it has several volumes, but they are not one mask each")
    return [(Structure(str(layer + 1)), values[0] if values else 1)]


def whole_labels(values: NDArray, most: int) -> tuple[NDArray, list[int]]:
    """A label map with its values rounded, and the values besides 0. Raises if they aren't whole, or too many."""
    found = np.zeros(1, values.dtype)
    for plane in values:
        found = np.union1d(found, plane[plane != 0])
        if len(found) > 10 * most:
            break
    whole = np.unique(found.round())
    if len(whole) > most + 1 or np.abs(found - found.round()).max() > _NEARLY_WHOLE:
        is_image = np.abs(found).max() > most  # otherwise it may be scores, or labels that were interpolated
        raise (NotAMask if is_image else NotItsMask)(
            f"it is no label map: it has {len(found):,} or more values, from {found[0]:g} to {found[-1]:g}"
        )
    return values if np.array_equal(whole, found) else values.round(), [int(value) for value in whole if value]
