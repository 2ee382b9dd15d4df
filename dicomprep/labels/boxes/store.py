"""Boxes on the planes of a cache."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.identity import RowIdentities
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.labels import saving
from dicomprep.labels.rows import Annotated
from dicomprep.text import count


class Boxes(Annotated):
    """Any number of boxes for each annotated row, as `join_boxes` or `Masks.boxes` gives them.

    Attributes:
        names: The names of the classes.
        rows: The annotated rows, including those without a box.

    Examples:
        >>> boxes = dp.join_boxes(cache, "archive/labels.csv", ("x0", "y0", "x1", "y1"))
        >>> [own.shape for own in boxes.take([0, 1])]  # the first chest is normal, and the second has a mass
        [(0, 4), (1, 4)]
    """

    def __init__(
        self,
        names: list[str],
        images: RowIdentities,
        owners: ArrayLike,
        boxes: ArrayLike,
        classes: ArrayLike,
    ) -> None:
        super().__init__(names, images)
        order = np.argsort(owners, kind="stable")
        self._boxes = np.asarray(boxes, np.float32).reshape(-1, 4)[order]
        self._classes = np.asarray(classes, np.int64)[order]
        self._owners = np.asarray(owners, np.int64)[order]
        self._starts = np.append(np.searchsorted(self._owners, self.rows), len(order))

    def __repr__(self) -> str:
        return f"Boxes({len(self._boxes):,} of {self.names[:20]} on {count(len(self), 'row')})"

    def take(self, rows: ArrayLike) -> list[NDArray[np.float32]]:
        """The boxes of some rows: for each, (n, 4) as x0, y0, x1, y1 in plane pixels.

        Args:
            rows: A flat list of annotated rows.
        """
        return [self._boxes[span].copy() for span in self._spans(rows)]

    def classes(self, rows: ArrayLike) -> list[NDArray[np.int64]]:
        """The classes of those boxes: for each row, (n,) places in `names`.

        Args:
            rows: A flat list of annotated rows.
        """
        return [self._classes[span].copy() for span in self._spans(rows)]

    def present(self, rows: ArrayLike) -> NDArray[np.bool_]:
        return np.array([np.isin(np.arange(len(self.names)), own) for own in self.classes(rows)])

    def save(self, path: PathLike) -> None:
        """Write one file that `np.load` can open too.

        Args:
            path: Such as "boxes.npz".
        """
        arrays: dict[str, NDArray] = {"owners": self._owners, "boxes": self._boxes, "classes": self._classes}
        saving.save(path, "boxes", self.images, {"names": self.names}, **arrays)

    @classmethod
    def load(cls, path: PathLike, cache: Cache | PathLike | None = None) -> "Boxes":
        """Open saved boxes.

        Args:
            path: What `save` wrote.
            cache: Their cache, or a copy without a key; any other is refused. Rows that it lacks are dropped.
        """
        with saving.loading(path, "boxes") as (about, images, arrays):
            boxes = cls(about["names"], images, arrays["owners"], arrays["boxes"], arrays["classes"])
        return boxes if cache is None else boxes._on(as_cache(cache))

    def moved_to(self, cache: Cache, rows: NDArray[np.int64]) -> "Boxes":
        order, owners = self._order_on(rows, self._owners)
        images = RowIdentities.of_frames(cache, np.sort(rows[rows >= 0]), drawn=True)
        return Boxes(list(self.names), images, owners, self._boxes[order], self._classes[order])

    def classes_in_use(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self.names)), self._classes)

    def _spans(self, rows: ArrayLike) -> list[slice]:
        return [slice(self._starts[place], self._starts[place + 1]) for place in self._places(rows).ravel()]
