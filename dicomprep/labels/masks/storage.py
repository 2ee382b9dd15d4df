"""Masks on the planes of a cache, kept as the packed bits of their bounding boxes."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from dicomprep.arrays import Int64s, Pixels, Rows
from dicomprep.cache.identity import RowIdentities
from dicomprep.cache.reader import Cache
from dicomprep.checks import suggest
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.labels import base
from dicomprep.labels.base import ClassName, Regions, several
from dicomprep.labels.boxes import Boxes
from dicomprep.labels.masks.contacts import Contacts, overlapping_pairs
from dicomprep.labels.masks.mask_array import MaskArray
from dicomprep.text import count, printable

if TYPE_CHECKING:
    from dicomprep.pixels.tiles import TiledPlanes

_ROW = 0
_CLASS = 1
_BOX = slice(2, 6)


class Piece(NamedTuple):
    """One mask that isn't empty, as its bounding box and the bits within. They are deflated, since a join has many."""

    box: tuple[int, int, int, int]
    deflated: bytes

    @classmethod
    def of(cls, mask: NDArray[np.bool_]) -> "Piece | None":
        """The piece of a 2D mask, or None if the mask is empty."""
        ys = np.flatnonzero(mask.any(axis=1))
        if not ys.size:
            return None
        xs = np.flatnonzero(mask[ys[0] : ys[-1] + 1].any(axis=0))
        x0, y0, x1, y1 = box = int(xs[0]), int(ys[0]), int(xs[-1]) + 1, int(ys[-1]) + 1
        return cls(box, zlib.compress(np.packbits(mask[y0:y1, x0:x1]).data, 1))

    @property
    def bits(self) -> NDArray[np.uint8]:
        return np.frombuffer(zlib.decompress(self.deflated), np.uint8)

    def cropped(self) -> NDArray[np.bool_]:
        """The mask within its box."""
        return _unpacked(self.bits, *self.box)

    def paint(self, mask: NDArray[np.bool_]) -> None:
        """Set the piece's pixels in a mask of its frame's size."""
        x0, y0, x1, y1 = self.box
        mask[y0:y1, x0:x1] |= self.cropped()

    def unpacked(self, shape: tuple[int, int]) -> NDArray[np.bool_]:
        mask = np.zeros(shape, bool)
        self.paint(mask)
        return mask


def _unpacked(bits: NDArray[np.uint8], x0: int, y0: int, x1: int, y1: int) -> NDArray[np.bool_]:
    return np.unpackbits(bits, count=(y1 - y0) * (x1 - x0)).view(bool).reshape(y1 - y0, -1)


def _offsets(pieces: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where the bits of each piece begin, and then their end."""
    areas = (pieces[:, 4:] - pieces[:, 2:4]).prod(axis=1)
    return np.append(0, np.cumsum(-(-areas // 8)))


class Masks(Regions):
    """A mask of each class for each annotated row, as `join_masks` gives them. Classes may overlap.

    Attributes:
        names: The names of the classes.
        rows: The annotated rows, including those whose masks are empty.
        shape: The planes' height and width.
        report: A pyarrow table of what became of each file. It is None for an array, and for loaded masks.

    Examples:
        >>> masks = dp.join_masks(ct, dp.to_hu(ct[:])[:, None] > 300, ["bone"])
        >>> masks.save("masks.npz")
        >>> dp.Masks.load("masks.npz", ct).take([5, 6]).shape
        (2, 1, 224, 224)
    """

    def __init__(
        self,
        names: list[str],
        images: RowIdentities,
        shape: tuple[int, int],
        pieces: NDArray[np.int64],
        bits: NDArray[np.uint8],
        contacts: Contacts | None = None,
    ) -> None:
        super().__init__(names, images)
        self.shape = shape
        self.report: pa.Table | None = None
        self._pieces = pieces  # (N, 6): row, class and box, in order
        self._bits = bits
        self._contacts = contacts  # None where the planes are all that is known
        self._offsets = _offsets(pieces)
        self._starts = np.append(np.searchsorted(pieces[:, _ROW], self.rows), len(pieces))  # of each row's pieces

    @classmethod
    def of_pieces(
        cls,
        cache: Cache,
        names: list[str],
        rows: ArrayLike,
        pieces: Mapping[tuple[int, int], Piece],
        contacts: Contacts | None = None,
    ) -> "Masks":
        """Gather pieces, which are keyed by row and class."""
        keys = sorted(pieces)
        table = np.array([(*key, *pieces[key].box) for key in keys], np.int64).reshape(-1, 6)
        offsets = _offsets(table).tolist()
        bits = np.empty(offsets[-1], np.uint8)
        for key, (start, end) in zip(keys, pairwise(offsets), strict=True):
            bits[start:end] = pieces[key].bits
        annotated = np.unique(np.asarray(rows, np.int64))
        images = RowIdentities.of_frames(cache, annotated, drawn=True)
        return cls(names, images, cache.recipe.shape, table, bits, contacts)

    def __repr__(self) -> str:
        marked = len(np.unique(self._pieces[:, _ROW]))
        return f"Masks({self.names[:20]} on {count(len(self), 'row')}, of which {len(self) - marked:,} are empty)"

    def take(self, rows: ArrayLike, classes: Sequence[int] | None = None) -> NDArray[np.bool_]:
        """The masks of some rows, as (*rows.shape, classes, H, W).

        Args:
            rows: Annotated rows, in any shape.
            classes: Some places in `names`; by default all.
        """
        places = self._places(rows)
        kinds = range(len(self.names)) if classes is None else classes
        masks = np.zeros((places.size, len(kinds), *self.shape), bool)
        for of_row, place in zip(masks, places.ravel().tolist(), strict=True):
            start, end = self._starts[place : place + 2].tolist()
            numbers = dict(zip(self._pieces[start:end, _CLASS].tolist(), range(start, end), strict=True))
            for mask, kind in zip(of_row, kinds, strict=True):
                if (number := numbers.get(kind)) is not None:
                    x0, y0, x1, y1 = self._pieces[number, _BOX].tolist()
                    bits = self._bits[self._offsets[number] : self._offsets[number + 1]]
                    mask[y0:y1, x0:x1] = _unpacked(bits, x0, y0, x1, y1)
        return masks.reshape(*places.shape, *masks.shape[1:])

    def areas(self, rows: ArrayLike) -> NDArray[np.int64]:
        """Count the pixels of each class, as (*rows.shape, classes).

        Args:
            rows: Annotated rows, in any shape.
        """
        return self._areas[self._places(rows)]

    @cached_property
    def _areas(self) -> NDArray[np.int64]:
        areas = np.zeros((len(self), len(self.names)), np.int64)
        counts = [np.bitwise_count(self._bits[start:end]).sum() for start, end in pairwise(self._offsets.tolist())]
        areas[self._places(self._pieces[:, _ROW]), self._pieces[:, _CLASS]] = counts
        return areas

    def present(self, rows: ArrayLike) -> NDArray[np.bool_]:
        return self.areas(rows) > 0

    def pixels(self, row: int, kind: int) -> tuple[Int64s, Int64s]:
        """The rows and the columns of a class's pixels, as `np.nonzero` gives them.

        Args:
            row: An annotated row.
            kind: A place in `names`.
        """
        pieces = self._pieces_at(int(self._places(row)))
        for number in pieces.start + np.flatnonzero(self._pieces[pieces, _CLASS] == kind):
            x0, y0, x1, y1 = self._pieces[number, _BOX].tolist()
            bits = self._bits[self._offsets[number] : self._offsets[number + 1]]
            ys, xs = np.divmod(np.flatnonzero(_unpacked(bits, x0, y0, x1, y1)), x1 - x0)
            return ys + y0, xs + x0
        return np.empty(0, np.int64), np.empty(0, np.int64)

    def label_map(self, order: ClassName | Sequence[ClassName] = ()) -> "LabelMap":
        """Make a label map: one integer for each pixel, as softmax losses take it.

        The background is 0, and the classes count from 1, as in `names`. Classes that overlap where they were drawn are
        refused, unless `order` says which one a shared pixel takes.

        Args:
            order: Classes that are painted over the others, in this order: `["liver", "tumour"]`, or just `"tumour"`.

        Examples:
            >>> hu = dp.to_hu(ct[:])
            >>> masks = dp.join_masks(ct, np.stack([hu > -500, hu > 300], axis=1), ["head", "bone"])
            >>> labels = next(iter(dp.Loader(ct, 4, labels=masks.label_map(order="bone")))).labels
            >>> labels.shape, labels.dtype, labels.unique()
            (torch.Size([4, 224, 224]), torch.int64, tensor([0, 1, 2]))
        """
        return LabelMap(self, [str(name) for name in several(order)])

    def overlaps(self, rows: ArrayLike) -> Iterator[tuple[int, int, int]]:
        """Yield each row and two places in `names` for which the classes overlap, as they were drawn.

        Args:
            rows: A flat list of annotated rows.
        """
        places = self._places(rows)
        for row in self.rows[places[self.present(rows).sum(axis=1) > 1]].tolist():
            pairs = self._contacts.overlaps_in(row) if self._contacts else self._overlaps_on_plane(row)
            yield from ((row, one, other) for one, other in pairs.tolist())

    def _overlaps_on_plane(self, row: int) -> Int64s:
        union = self.painted(row, np.ones(len(self.names), np.uint8))
        if np.count_nonzero(union) == self.areas(row).sum():
            return np.empty((0, 2), np.int64)
        kinds = np.flatnonzero(self.areas(row)).tolist()
        return overlapping_pairs(dict(zip(kinds, self.take(row, kinds), strict=True)))

    def painted(self, row: int, codes: Pixels) -> Pixels:
        """A plane in which each pixel has the highest code among its classes, and each junction the code of its class.

        Args:
            row: An annotated row.
            codes: For each class, in the plane's dtype.
        """
        from dicomprep.pixels.tiles import paint_codes

        pieces = self._pieces_at(int(self._places(row)))
        plane = np.zeros(self.shape, codes.dtype)
        paint_codes(plane, codes[self._pieces[pieces, _CLASS]], *self._packed(pieces))
        if self._contacts:
            kinds, xs, ys = self._contacts.junctions_in(row).T
            plane[ys, xs] = codes[kinds]
        return plane

    @cached_property
    def tiled(self) -> "TiledPlanes":
        """The masks as the engine samples them, with a bit for each class."""
        from dicomprep.pixels.tiles import LAYER, paint_bits

        def paint(place: int, layers: Pixels) -> Int64s:
            pieces = self._pieces_at(place)
            paint_bits(layers, self._pieces[pieces, _CLASS], *self._packed(pieces))
            return np.unique(self._pieces[pieces, _CLASS] // LAYER)

        return _tiled(self, -(-len(self.names) // LAYER), 1, paint)

    def _pieces_at(self, place: int) -> slice:
        """The pieces of the row at a place in `rows`."""
        return slice(*self._starts[place : place + 2].tolist())

    def _packed(self, pieces: slice) -> tuple[Int64s, Int64s, NDArray[np.uint8]]:
        """The boxes, offsets and bits of some pieces, as the kernels that paint take them."""
        return self._pieces[pieces, _BOX].copy(), self._offsets[pieces.start : pieces.stop + 1], self._bits

    def boxes(self, *, islands: bool = True) -> Boxes:
        """Make the tightest boxes around the masks.

        Args:
            islands: A box for each connected part, where touching corners connect. Otherwise one for each class.
        """
        pieces = self._pieces
        if islands:
            from dicomprep.pixels.islands import island_boxes

            found = [
                (row, kind, *box)
                for row in np.unique(pieces[:, _ROW]).tolist()
                for kind in np.flatnonzero(self.present(row)).tolist()
                for box in island_boxes(self.take(row, [kind])[0])
            ]
            pieces = np.array(found, np.int64).reshape(-1, 6)
        return Boxes(list(self.names), self.images, pieces[:, _ROW], pieces[:, _BOX], pieces[:, _CLASS])

    def save(self, path: PathLike) -> None:
        """Write one file that `np.load` can open too.

        Args:
            path: Such as "masks.npz".
        """
        about = {"names": self.names, "shape": self.shape}
        contacts = self._contacts._asdict() if self._contacts else {}
        base.save(path, "masks", self.images, about, pieces=self._pieces, bits=self._bits, **contacts)

    @classmethod
    def load(cls, path: PathLike, cache: Cache | PathLike | None = None) -> "Masks":
        """Open saved masks. This needs no decoder.

        Args:
            path: What `save` wrote.
            cache: Their cache, or a copy without a key; any other is refused. Rows that it lacks are dropped.
        """
        with base.loading(path, "masks") as (about, images, arrays):
            height, width = about["shape"]
            contacts = Contacts(arrays["overlaps"], arrays["junctions"]) if "overlaps" in arrays else None
            masks = cls(about["names"], images, (height, width), arrays["pieces"], arrays["bits"], contacts)
        return masks._loaded_for(cache)

    def moved_to(self, cache: Cache, rows: NDArray[np.int64]) -> "Masks":
        def moved(table: Int64s) -> tuple[Int64s, Int64s]:
            order, new_rows = self._order_on(rows, table[:, _ROW])
            return order, np.column_stack([new_rows, table[order, 1:]])

        order, pieces = moved(self._pieces)
        contacts = self._contacts and Contacts(*(moved(table)[1] for table in self._contacts))
        bits = self._bits
        if not np.array_equal(order, np.arange(len(self._pieces))):
            spans = zip(self._offsets[order].tolist(), self._offsets[order + 1].tolist(), strict=True)
            bits = np.concatenate([bits[:0], *(bits[start:end] for start, end in spans)])
        images = RowIdentities.of_frames(cache, np.sort(rows[rows >= 0]), drawn=True)
        return Masks(list(self.names), images, self.shape, pieces, bits, contacts)

    def classes_in_use(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self.names)), self._pieces[:, _CLASS])


class LabelMap(Regions):
    """Masks as one integer for each pixel, as `Masks.label_map` gives them. A loader takes it for its `labels`.

    Attributes:
        masks: Those that it was made of.
        names: The names of the labels from 1 on.
        rows: The annotated rows.
        order: The classes that are painted over the others.

    Examples:
        >>> masks = dp.join_masks(ct, dp.to_hu(ct[:])[:, None] > 300, ["bone"])
        >>> masks.label_map().take([5, 6]).shape
        (2, 224, 224)
    """

    def __init__(self, masks: Masks, order: list[str]) -> None:
        super().__init__(masks.names, masks.images)
        self.masks = masks
        self.shape = masks.shape
        self.order = [self._class_called(name) for name in order]
        if twice := [name for name in self.order if self.order.count(name) > 1]:
            raise SettingError(printable(f"order has the class {twice[0]!r} twice."))
        self._check_overlaps()
        # The engine lets the higher code win. So codes count the classes in the order in which they are painted.
        by_code = [name for name in self.names if name not in self.order] + self.order
        self._codes = np.array([by_code.index(name) + 1 for name in self.names], np.min_scalar_type(len(by_code)))
        #: For each code its label, or None where they are the same.
        self.label_of_code = None if by_code == self.names else np.append(0, np.argsort(self._codes) + 1)

    def _class_called(self, name: str) -> str:
        alike = [name] if name in self.names else [own for own in self.names if own.casefold() == name.casefold()]
        if len(alike) != 1:
            raise SettingError(
                printable(f"order has the class {name!r}, but the masks don't. {suggest(name, self.names)}")
            )
        return alike[0]

    def _check_overlaps(self) -> None:
        unordered = set(self.names) - set(self.order)
        for row, *kinds in self.masks.overlaps(self.rows) if len(unordered) > 1 else ():
            one, other = (self.names[kind] for kind in kinds)
            if {one, other} <= unordered:
                raise SettingError(
                    printable(
                        f"The classes {one!r} and {other!r} overlap in row {row}, but a label map has one class for "
                        f"each pixel. Say which lies on top, as in label_map(order={[one, other, *self.order]})."
                    )
                )

    @cached_property
    def tiled(self) -> "TiledPlanes":
        """The codes, as the engine samples them."""

        def paint(place: int, layers: Pixels) -> Int64s:
            layers[0, : self.shape[0], : self.shape[1]] = self.masks.painted(self.rows[place], self._codes)
            return np.zeros(1, np.int64)

        return _tiled(self.masks, 1, self._codes.itemsize, paint)

    def __repr__(self) -> str:
        return f"LabelMap({self.names[:20]} on {count(len(self), 'row')})"

    def take(self, rows: ArrayLike) -> Pixels:
        """The label maps of some rows, as (*rows.shape, H, W) uint8, or with over 255 classes uint16.

        Args:
            rows: Annotated rows, in any shape.
        """
        places = self._places(rows)
        codes = np.zeros((*places.shape, *self.shape), self._codes.dtype)
        for row, plane in zip(self.rows[places.ravel()].tolist(), codes.reshape(-1, *self.shape), strict=True):
            plane[:] = self.masks.painted(row, self._codes)
        return codes if self.label_of_code is None else self.label_of_code.astype(codes.dtype)[codes]

    def present(self, rows: ArrayLike) -> NDArray[np.bool_]:
        return self.masks.present(rows)

    def moved_to(self, cache: Cache, rows: Rows) -> "LabelMap":
        return LabelMap(self.masks.moved_to(cache, rows), self.order)

    def classes_in_use(self) -> NDArray[np.bool_]:
        return self.masks.classes_in_use()

    @property
    def _noun(self) -> str:
        return "masks"


def _tiled(masks: Masks, layers: int, itemsize: int, paint: Callable[[int, Pixels], Int64s]) -> "TiledPlanes":
    """The tiled planes of each annotated row, and then those of an empty one, as (rows + 1, layers).

    `paint` draws the row at a place in `rows` on a canvas, and says which of its layers it has used.
    """
    from dicomprep.pixels import tiles

    canvas = tiles.canvas(layers, masks.shape, itemsize)
    data = bytearray(tiles.pack(canvas[0]).data)  # all empty planes share the first. A bytearray grows in place
    starts = np.zeros((len(masks) + 1, layers), np.int64)
    lengths = np.full_like(starts, len(data) // 4)
    for place in np.flatnonzero(masks.present(masks.rows).any(axis=1)).tolist():
        for layer in paint(place, canvas).tolist():
            packed = tiles.pack(canvas[layer])
            canvas[layer] = 0
            starts[place, layer] = len(data) // 4
            lengths[place, layer] = len(packed)
            data += packed.data
    return tiles.TiledPlanes(np.frombuffer(data, np.int32), starts, lengths, masks.shape, itemsize)


def as_masks(cache: Cache, rows: NDArray[np.int64], given: ArrayLike, names: Sequence[object] | None) -> Masks:
    """Masks from (rows, classes, H, W), or from a label map (rows, H, W) with 0 for none."""
    if hasattr(given, "detach"):  # NumPy has no bfloat16
        given = given.detach().cpu().float() if given.is_floating_point() else given.detach().cpu()  # type: ignore[union-attr]
    if isinstance(given, MaskArray) and not given.as_bits:
        names = range(1, given.shape[1] + 1) if names is None else names
        given = given.codes[:, 0] if len(names) == given.shape[1] else given
    array = given if isinstance(given, MaskArray) else np.asarray(given)
    shape = cache.recipe.shape
    fits = array.ndim in (3, 4) and len(array) == len(rows) and array.shape[-2:] == shape
    if not fits or array.dtype.kind not in "biuf":
        raise SettingError(
            f"Masks must be numbers on the cache's planes, of shape {(len(rows), 'classes', *shape)} or "
            f"{(len(rows), *shape)}, not {array.dtype} of shape {array.shape}. Undo a transform's crop or size with "
            "its warp's inverse()."
        )
    values = [np.array([0, 1])] * len(array) if array.dtype == bool else list(map(np.unique, array))
    found = np.unique(np.concatenate([[0], *values]))
    as_picture = found.tolist() == [0, 255] and len(names or ()) < 255
    highest = 1 if as_picture else max(int(np.nan_to_num(found, posinf=0).max()), 1)
    top = 1 if array.ndim == 4 else highest if names is None else len(names)
    if not as_picture and not np.isin(found, np.arange(top + 1)).all():
        raise SettingError(
            f"These masks may hold only whole numbers from 0 to {top}. Threshold scores first, as in p > 0.5."
        )
    classes = array.shape[1] if array.ndim == 4 else top
    titles = [str(name) for name in (range(1, classes + 1) if names is None else names)]
    if len(set(titles)) != classes or len(titles) != classes:
        raise SettingError(f"There are {classes} masks for each row, which need as many names, not {titles[:20]}.")
    pieces: dict[tuple[int, int], Piece] = {}
    for row, of_row, present in zip(rows.tolist(), array, values, strict=True):
        if array.ndim == 4:
            masks: Iterable[tuple[int, NDArray]] = enumerate(of_row.astype(bool, copy=False))
        else:
            masks = ((0 if as_picture else int(value) - 1, of_row == value) for value in present if value)
        pieces.update(((row, kind), piece) for kind, mask in masks if (piece := Piece.of(mask)))
    return Masks.of_pieces(cache, titles, rows, pieces)
