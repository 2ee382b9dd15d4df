"""The JSON file that says what a cache consists of. Replacing it is the commit."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from dicomprep.checks import check_version, whole
from dicomprep.disk import replacing
from dicomprep.errors import DicomprepError, cause
from dicomprep.recipe import Recipe
from dicomprep.redaction import redact

NAME = "manifest.json"
SURVEY = ".survey"  # the notes of an unfinished run
FORMAT = "dicomprep-cache"
PACKED = "dicomprep-cache-packed"
VERSION = 3
_WORKING_VERSION = 2  # of a cache that is no release and includes no file
PART_NAME = re.compile(r"planes-\d{5,}\.npy|(index|files|erasures|origins)-[0-9a-f]{16}\.parquet")
WITHHELD = "(withheld)"  # in place of a source whose name the cache may not hold
_LISTS = ("shards", "index", "files", "erasures", "origins")
#: What the keys that each version brought stand for in earlier ones.
_ADDED: dict[int, dict[str, object]] = {
    2: {"erasures": [], "salt": None, "withheld": None},
    3: {"origins": [], "release": None, "included": []},
}


class Part(NamedTuple):
    """A shard or a piece of a table."""

    file: str
    length: int  # in planes or records
    checksum: str


class Release(NamedTuple):
    """What the manifest of a copy with a key says about it."""

    key_check: str  #: follows from the key, and so tells another one
    left_out: dict[str, int]  #: how many of the chosen rows were not copied, by the reason


def shard_name(number: int) -> str:
    return f"planes-{number:05d}.npy"


def shard_number(part: Part) -> int:
    return int(part.file.removeprefix("planes-").removesuffix(".npy"))


def is_cache(folder: Path, form: str = FORMAT) -> bool:
    """Whether a folder is a cache, and not a source that happens to hold a file of the manifest's name."""
    try:
        with (folder / NAME).open("rb") as file:
            return form.encode() in file.read(100)
    except OSError:
        return False


def can_be_included(name: str) -> bool:
    """Whether a file name is safe to include beside a cache's own files, both in a folder and behind a URL."""
    is_plain = re.fullmatch(r"[^./\\:?#%\x00-\x1f][^/\\:?#%\x00-\x1f]*", name) is not None
    return is_plain and name.lower() != NAME and not PART_NAME.fullmatch(name) and not name.startswith("chunk-")


def packed_error(place: object) -> DicomprepError:
    return DicomprepError(
        f"{redact(str(place))} is a URL or a packed cache, which can't be changed in place. Change the plain cache "
        "that it was made of, or a copy in a folder, and copy that to it again. What was erased is then deleted."
    )


@dataclass
class Manifest:
    recipe: Recipe
    rows: int = 0
    next_shard: int = 0  # names are never reused, so an open reader can't mistake one shard for another
    compact: bool = False  # each table is one part, in which no record replaces another
    tags: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    shards: list[Part] = field(default_factory=list)
    index: list[Part] = field(default_factory=list)
    files: list[Part] = field(default_factory=list)
    erasures: list[Part] = field(default_factory=list)
    salt: str | None = None  # of the tokens in `erasures`, once anything has been erased
    version: int = field(default=_WORKING_VERSION, compare=False)  # that it was read as
    withheld: list[str] | None = None  # in a pseudonymised copy, the columns that were dropped
    origins: list[Part] = field(default_factory=list)  # in a release, a keyed name of each row's original
    release: Release | None = None  # None in a pseudonymised copy of version 2, too
    included: list[str] = field(default_factory=list)  # the files of labels, masks, boxes and splits in a copy

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            content = json.loads((folder / NAME).read_bytes())
            if isinstance(content, dict) and content.get("format") == PACKED:
                raise packed_error(folder)
            return cls.from_dict(content, folder)
        except (FileNotFoundError, NotADirectoryError):
            state = f"it has no {NAME}" if folder.exists() else "there is no such folder"
            raise DicomprepError(
                f"{folder} is not a dicomprep cache: {state}. Make one with `dicomprep ingest`."
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DicomprepError(
                f"{folder / NAME} is damaged or unreadable: {cause(error)}. Restore it, or ingest to a new folder."
            ) from error

    @classmethod
    def from_dict(cls, content: object, place: object) -> "Manifest":
        """A manifest from its JSON. Damage raises a ValueError, a KeyError or a TypeError."""
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise DicomprepError(f"{place} is not a dicomprep cache: its {NAME} is another program's.")
        check_version(place, content["version"], VERSION)
        for version, added in _ADDED.items():
            if content["version"] < version:
                content |= added
        parts: dict[str, Any] = {key: [Part(**part) for part in content[key]] for key in _LISTS}
        for part in (part for group in parts.values() for part in group):
            whole("length", part.length, 0)
            if not PART_NAME.fullmatch(part.file):
                raise ValueError(f"{part.file!r} is no name of a cache's file")
        rows, next_shard = (whole(key, content[key], 0) for key in ("rows", "next_shard"))
        plain = {key: content[key] for key in ("compact", "tags", "sources", "salt", "withheld", "version")}
        included = list(content["included"])
        if not all(map(can_be_included, included)):
            raise ValueError("it includes a file whose name is not allowed")
        release = content["release"] and Release(**content["release"])
        return cls(Recipe(**content["recipe"]), rows, next_shard, **plain, **parts, release=release, included=included)

    def to_dict(self) -> dict[str, Any]:
        """The manifest as a dict for JSON, in format version 2 unless its contents need a later one."""
        version = VERSION if self.release or self.included else _WORKING_VERSION
        content = {"format": FORMAT, "version": version} | vars(self)
        content |= {"version": version, "recipe": self.recipe.to_dict()}
        content |= {key: [part._asdict() for part in getattr(self, key)] for key in _LISTS}
        content["release"] = self.release and self.release._asdict()
        return {key: value for key, value in content.items() if version == VERSION or key not in _ADDED[VERSION]}

    def write(self, folder: Path) -> None:
        with replacing(folder / NAME) as temporary:
            temporary.write_text(json.dumps(self.to_dict(), indent=1) + "\n")

    @property
    def tables(self) -> list[Part]:
        return self.index + self.files + self.erasures + self.origins

    @property
    def parts(self) -> list[Part]:
        return self.shards + self.tables

    def naming_only(self, used: Collection[int]) -> "Manifest":
        """The manifest with all but the `used` sources withheld, since a folder may be named after a patient."""
        kept = self.sources[: max(used, default=-1) + 1]
        return replace(self, sources=[root if number in used else WITHHELD for number, root in enumerate(kept)])
