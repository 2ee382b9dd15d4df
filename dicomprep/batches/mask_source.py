"""A loader's masks or label map as a plane source, from which the engine renders them in the images' geometry."""

import numpy as np
import torch
from torch import Tensor

from dicomprep.arrays import Rows
from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.warp import Warp
from dicomprep.engine.devices import CPU, check_room
from dicomprep.engine.plan import Crops, Grids, MaskPlan
from dicomprep.engine.transfer import upload
from dicomprep.labels.masks.storage import LabelMap, Masks


class MaskSource:
    """Makes batches of masks, with an axis for the classes after the first; or of label maps, without one.

    Args:
        masks: What is shown.
        rows: The annotated rows that may be asked for.
        device: Keeps their planes there. Otherwise each batch takes its own along.
    """

    def __init__(self, masks: Masks | LabelMap, rows: Rows, device: torch.device | None = None) -> None:
        self.masks = masks
        self._rows = np.unique(rows)
        self._planes = masks.tiled.locate(np.append(np.searchsorted(masks.rows, self._rows), -1))
        if device is not None and device != CPU:
            planes = self._planes.compacted()
            check_room(planes.data.nbytes, device, "Keeping the masks", "Keep fewer with rows=, or pass keep='disk'.")
            with torch.inference_mode(False):  # a blocking copy, so that any stream may read them afterwards
                self._planes = planes._replace(data=torch.from_numpy(planes.data).to(device))

    def planes(self, maker: BatchMaker, rows: Rows, warp: Warp | None) -> Tensor:
        """The masks of (B, slab) rows. Each line is laid together and warped, and the row -1 is empty."""
        if warp is None:
            return self._render(maker, rows, self.masks.shape, None)
        return self._render(maker, rows, warp.size, Crops.of(warp.places(), warp.bends))

    def volumes(self, maker: BatchMaker, rows: Rows, size: tuple[int, ...], grids: Grids) -> Tensor:
        """The masks on some grids. `rows` are those of their slices."""
        return self._render(maker, rows, size, grids)

    def _render(self, maker: BatchMaker, rows: Rows, size: tuple[int, ...], geometry: Crops | Grids | None) -> Tensor:
        masks = self.masks
        numbers = np.where(rows < 0, -1, np.searchsorted(self._rows, rows))
        plan = MaskPlan(numbers, size, len(masks.names) if isinstance(masks, Masks) else 0, geometry)
        rendered = maker.renderer.render_masks(self._planes, plan, maker.output)
        if isinstance(masks, Masks):
            return rendered
        if masks.label_of_code is None:
            return rendered[:, 0]
        return upload([masks.label_of_code], rendered.device)[0].take(rendered[:, 0])
