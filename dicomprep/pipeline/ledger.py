"""What a cache remembers of its input files, which tells a run what is left to do."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa

from dicomprep.cache.schema import ARCHIVE
from dicomprep.cache.shards import checksum
from dicomprep.glossary import FAILURES
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.sources.items import Item

Key = tuple[int, str]
_RETRIED = {*FAILURES, "link"}


def settings_of(job: Job) -> dict[str | None, int]:
    """By a record's reason, a hash of the settings that could change it. Other reasons hold for good."""
    tags = checksum(ascii(job.tags).encode())
    selection = checksum(ascii(tuple(job.selection)).encode())
    return {None: tags, "filtered": selection, "other-format": selection, ARCHIVE: tags ^ selection}


class Ledger:
    def __init__(self, files: pa.Table, job: Job) -> None:
        self._files = files
        self._settings = settings_of(job)
        self._sources, self._paths, self._reasons, self._sizes, self._stamps, self._made_with = (
            files[name].to_pylist() for name in ("source", "path", "reason", "size", "stamp", "settings")
        )
        self._places = dict(zip(self._keys(), range(len(files)), strict=True))

    def _keys(self) -> Iterator[Key]:
        return zip(self._sources, self._paths, strict=True)

    def __contains__(self, key: Key) -> bool:
        return key in self._places

    def record(self, key: Key) -> dict[str, Any] | None:
        place = self._places.get(key)
        return None if place is None else self._files.slice(place, 1).to_pylist()[0]

    def reason(self, key: Key) -> str | None:
        return self._reasons[self._places[key]]

    def is_done(self, item: Item) -> bool:
        """Whether the item's record still holds. If it may, the item gets the digest that would show it."""
        if (place := self._places.get(item.key)) is None:
            return False
        reason = self._reasons[place]
        holds = (
            reason not in _RETRIED
            and self._made_with[place] == self._settings.get(reason, 0)
            and self._sizes[place] == item.size
            and not (reason == ARCHIVE and item.key in self._troubled)
        )
        if holds and self._stamps[place] == item.stamp:
            return True
        item.cached = reason is None or self._files["rows"][place].as_py() != []
        if holds and reason in (None, "duplicate"):
            item.known_digest = self._files["digest"][place].as_py()
        return False

    @cached_property
    def failures(self) -> set[Key]:
        return {key for key, reason in zip(self._keys(), self._reasons, strict=True) if reason in FAILURES}

    @cached_property
    def _troubled(self) -> set[Key]:
        """The folders and archives that hold a failure."""
        return {(source, parent) for source, path in self.failures for parent in parents(path)}

    def kept(self) -> dict[int, int]:
        """The first row of each cached image, by its identity."""
        columns = self._reasons, self._files["identity"].to_pylist(), self._files["rows"].to_pylist()
        return {identity: rows[0] for reason, identity, rows in zip(*columns, strict=True) if reason is None}

    def duplicates(self) -> Iterator[tuple[Key, int, int]]:
        """Each dropped copy, with its identity and the row that it points to."""
        for place, reason in enumerate(self._reasons):
            if reason == "duplicate":
                identity, row = (self._files[name][place].as_py() for name in ("identity", "duplicate_of"))
                yield (self._sources[place], self._paths[place]), identity, row

    def digests(self, source: int) -> dict[str, int]:
        """The digest of each cached file of a source."""
        columns = self._keys(), self._reasons, self._files["digest"].to_pylist()
        return {key[1]: digest for key, reason, digest in zip(*columns, strict=True) if key[0] == source and not reason}


def parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
