"""Where the readers of mask files draw: on the source frames of a cache's rows."""

from collections.abc import Iterable, Sequence

import numpy as np

from dicomprep.cache.reader import Cache
from dicomprep.cache.records import Record
from dicomprep.labels.masks.store import Masks, Piece
from dicomprep.space import geometry, raster
from dicomprep.space.raster import Mask


def source_shape(record: Record) -> tuple[int, int]:
    return record["source_height"], record["source_width"]


class Canvas:
    """Masks by row and class, at the size of their sources. What is drawn twice unites."""

    def __init__(self) -> None:
        self.names_its_patient: bool | None = None  #: whether its file's path does, where only that can tell
        self.records: dict[int, Record] = {}  #: of the annotated rows
        self.pieces: dict[tuple[int, str], list[Piece]] = {}

    def annotate(self, records: Iterable[Record]) -> None:
        """Mark rows as annotated, whether or not anything is drawn on them."""
        self.records.update((record["row"], record) for record in records)

    def draw(self, record: Record, classes: Sequence[str], mask: Mask) -> bool:
        """Add a mask to some classes of a row. Returns whether it has any pixel."""
        self.records[record["row"]] = record
        if piece := Piece.of(mask):
            for name in classes:
                self.pieces.setdefault((record["row"], name), []).append(piece)
        return piece is not None

    def add(self, other: "Canvas") -> None:
        self.records.update(other.records)
        for key, pieces in other.pieces.items():
            self.pieces.setdefault(key, []).extend(pieces)

    def on_planes(self, cache: Cache, names: list[str]) -> Masks:
        pieces = {}
        for (row, name), parts in self.pieces.items():
            record = self.records[row]
            mask = np.zeros(source_shape(record), bool)
            for part in parts:
                part.paint(mask)
            if piece := Piece.of(raster.to_plane(mask, geometry.geometry_of(record), cache.recipe.shape)):
                pieces[row, names.index(name)] = piece
        return Masks.of_pieces(cache, names, list(self.records), pieces)
