"""The shard store of a packed cache: it keeps to the version that was opened, while uploads replace its chunks."""

import time
import warnings
from functools import partial

import numpy as np
import xxhash
from numpy.typing import NDArray

from dicomprep.cache.manifest import Part
from dicomprep.cache.packed import pack as packs
from dicomprep.cache.packed.chunks import NO_CHUNK, ChunkLayout
from dicomprep.cache.packed.mirror import Bytes, Mirror
from dicomprep.cache.packed.pack import Contents, NoPackError, Pack
from dicomprep.cache.snapshot import Snapshot
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, ErasedError
from dicomprep.pixels.planes import Planes
from dicomprep.text import count


class PackedStore:
    """The planes of the version that a packed cache has when it is opened.

    An upload deletes the chunks that it replaces. So once one is seen, each plane is taken from where that upload has
    the very same pixels. A row whose pixels it no longer has is lost.

    Attributes:
        snapshot: The tables of the version.
    """

    def __init__(self, pack: Pack, mirror: PathLike | None, budget: int | None) -> None:
        self._pack = pack
        self._next_look = 0.0
        self._stamp = pack.stamp()
        contents = pack.contents(self._stamp)
        self._mirror = Mirror(mirror, budget, str(pack.path))
        self.snapshot = self._tables_of(contents)
        self._layout = ChunkLayout(pack, contents, self._mirror, self.snapshot)
        self._lost: NDArray[np.bool_] | None = None  # until another upload is seen

    def _tables_of(self, contents: Contents) -> Snapshot:
        """Fetch the tables of an upload. The mirror drops the files that don't belong to that upload."""
        self._mirror.keep_only({name.removesuffix(".zst") for name in contents.files})
        return self._pack.snapshot(contents, self._table)

    def _table(self, part: Part) -> Bytes:
        fetch = partial(self._pack.table, part)
        return self._mirror.get(part.file, fetch, lambda data: xxhash.xxh3_64_hexdigest(data.data) == part.checksum)[0]

    def layout(self) -> ChunkLayout:
        return self._layout

    def lost(self, lately: bool) -> NDArray[np.bool_]:
        if not lately or time.monotonic() >= self._next_look:
            self._follow()
        return self.snapshot.is_absent if self._lost is None else self._lost

    def locate(self, rows: NDArray[np.int64]) -> Planes:
        while True:
            layout = self._layout
            if self._lost is not None and (is_gone := layout.chunk_of_row[rows] == NO_CHUNK).any():
                raise ErasedError(
                    f"Row {rows[is_gone].flat[0]} of {self.snapshot.name} was erased or revised since the cache was "
                    "opened. Call `refresh()`, and keep to `cache.rows`."
                )
            try:
                return layout.locate(rows)
            except DicomprepError:  # a chunk may have gone with a new upload
                self._follow()
                if self._layout is layout:
                    raise

    def _follow(self) -> None:
        """Look for a new upload. Raises if the pack is gone, or holds another cache."""
        started = time.monotonic()
        try:
            stamp = self._pack.stamp()
        except NoPackError:
            self._mirror.keep_only(())
            raise DicomprepError(f"The packed cache {self.snapshot.name} is gone: it was deleted or moved.") from None
        if stamp != self._stamp:
            self._take_over(self._pack.contents(stamp))
            self._stamp = stamp
        if isinstance(self._pack.path, str):  # a look at a folder costs next to nothing
            ended = time.monotonic()
            self._next_look = max(
                started + packs.LOOK_AFTER, ended + (ended - started)
            )  # a slow one leaves time to work

    def _take_over(self, contents: Contents) -> None:
        if contents == self._layout.contents:
            return
        current = self.snapshot
        later = self._tables_of(contents)
        if not current.is_continued_by(later):
            raise DicomprepError(f"{current.name} was replaced: it now holds another cache. Open it again.")
        rows = slice(current.manifest.rows)
        is_same = later.has_pixels[rows] & (later.checksums[rows] == current.checksums)
        lost = current.is_absent | later.is_absent[rows] | (current.has_pixels & ~is_same)
        self._lost = lost
        self._layout = ChunkLayout(self._pack, contents, self._mirror, later, lost)
        if revised := int((lost & ~current.is_absent & ~later.is_absent[rows]).sum()):
            warnings.warn(
                f"A new upload to {current.name} has revised {count(revised, 'row')}. They are left out until the "
                "cache is refreshed.",
                stacklevel=2,
            )
