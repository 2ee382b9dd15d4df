"""What a cache remembers of its input files, which tells a run what is left to do."""

from collections.abc import Collection, Iterator
from functools import cached_property

import pyarrow as pa

from dicomprep.cache.records import ARCHIVE, Record
from dicomprep.cache.schema import RULES
from dicomprep.cache.shards import checksum
from dicomprep.errors import Skip
from dicomprep.glossary import FAILURES
from dicomprep.pipeline.selection import tags_hash
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.readers.blob import Digest
from dicomprep.sources.items import Item, Key
from dicomprep.sources.members import UNSOUND

_RETRIED = {*FAILURES, "link"}


def settings_of(job: Job) -> dict[str | None, int]:
    """By a record's reason, a hash of the settings that could change it. Other reasons hold for good."""
    tags = tags_hash(job.tags)
    selection = checksum(ascii(tuple(job.selection)).encode())
    return {None: tags, "filtered": selection, "other-format": selection, ARCHIVE: tags ^ selection}


class Ledger:
    """The file table as it stood at one commit."""

    def __init__(self, files: pa.Table, job: Job) -> None:
        self._files = files
        self._settings = settings_of(job)
        self._renew = job.renew
        self._sources = files["source"].to_pylist()
        self._paths = files["path"].to_pylist()
        self._reasons = files["reason"].to_pylist()
        self._sizes = files["size"].to_pylist()
        self._stamps = files["stamp"].to_pylist()
        self._made_with = files["settings"].to_pylist()
        self._rules = files["rules"].to_pylist()
        self._places = dict(zip(self._keys(), range(len(files)), strict=True))

    def _keys(self) -> Iterator[Key]:
        return zip(self._sources, self._paths, strict=True)

    def __contains__(self, key: Key) -> bool:
        return key in self._places

    def record(self, key: Key) -> Record | None:
        place = self._places.get(key)
        return None if place is None else self._files.slice(place, 1).to_pylist()[0]

    def reason(self, key: Key) -> str | None:
        return self._reasons[self._places[key]]

    def is_done(self, item: Item) -> bool:
        """Whether the item's record still holds. If it may, the item gets the digest that would show it."""
        if (place := self._places.get(item.key)) is None:
            return False
        reason = self._reasons[place]
        if item.missing:  # a file that is gone keeps its rows
            return reason not in _RETRIED
        if reason == "damaged" and (self._sizes[place], self._stamps[place]) == (item.size, item.stamp):
            detail = self._files["detail"][place].as_py()
            item.skip = Skip(reason, detail) if detail.startswith(UNSOUND) else item.skip
        holds = (
            reason not in _RETRIED
            and self._made_with[place] == self._settings.get(reason, 0)
            and self._sizes[place] == item.size
            and (self._rules[place] == RULES or not (self._renew or reason == "not-dicom"))
            and not (reason == ARCHIVE and item.key in self._troubled)
        )
        if holds and self._stamps[place] == item.stamp and (item.stamp or item.skip):  # 0 tells nothing
            return True
        item.cached = reason is None or self._files["rows"][place].as_py() != []
        if holds and reason in (None, "duplicate"):
            item.known_digest = self._digest(place)
        return False

    def _digest(self, place: int) -> Digest:
        return Digest(*(self._files[name][place].as_py() for name in ("digest", "pixels_start", "pixels_end")))

    def outdated(self) -> list[Key]:
        """The cached files that were read under earlier rules."""
        columns = zip(self._keys(), self._reasons, self._rules, strict=True)
        return [key for key, reason, rules in columns if reason is None and rules != RULES]

    def untagged(self) -> set[Key]:
        """The cached files that were read before some of the index's tags were asked for."""
        columns = zip(self._keys(), self._reasons, self._made_with, strict=True)
        return {key for key, reason, made_with in columns if reason is None and made_with != self._settings[None]}

    def members(self, archive: Key) -> list[Key]:
        """The files that came from an archive."""
        prefix = archive[1] + "/"
        return [key for key in self._keys() if key[0] == archive[0] and key[1].startswith(prefix)]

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

    def digests(self, sources: Collection[int]) -> Iterator[tuple[Key, int, Digest]]:
        """The size and the digest of each cached file of some sources."""
        for place, (key, reason) in enumerate(zip(self._keys(), self._reasons, strict=True)):
            if reason is None and key[0] in sources:
                yield key, self._sizes[place], self._digest(place)


def parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
