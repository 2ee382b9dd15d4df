"""Notes on which series each file belongs to, so that a stopped run under `scope="series"` needn't look again."""

import json
from contextlib import suppress
from pathlib import Path

from dicomprep.cache.shards import checksum
from dicomprep.sources.items import Item

NAME = ".survey"


class SurveyNotes:
    """The series of each file, as one line of JSON. They only save time, so a torn or missing line is no error."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / NAME
        self._series: dict[int, str | None] = {}
        self._unsaved: list[str] = []
        with suppress(FileNotFoundError), self._path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, TypeError):
                    file_hash, uid = json.loads(line)
                    self._series[file_hash] = uid

    def __contains__(self, item: Item) -> bool:
        return _file_hash(item) in self._series

    def __getitem__(self, item: Item) -> str | None:
        return self._series[_file_hash(item)]

    def add(self, item: Item, uid: str | None) -> None:
        self._unsaved.append(json.dumps([_file_hash(item), uid]))

    def save(self) -> None:
        if self._unsaved:
            with self._path.open("a") as file:
                file.write("\n" + "\n".join(self._unsaved))
            self._unsaved = []

    def discard(self) -> None:
        self._unsaved = []
        self._path.unlink(missing_ok=True)


def _file_hash(item: Item) -> int:
    """Hash of a file's path, size and timestamp."""
    return checksum(ascii((item.key, item.size, item.stamp)).encode())
