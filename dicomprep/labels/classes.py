"""`classes=`: choosing, ordering and merging the names that annotators gave."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence

from dicomprep.checks import one_of, suggest
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.text import printable

Name = str | int
#: Names to keep, in order; or for each class, the names that it is made of.
Choice = Name | Sequence[Name] | Mapping[str, Name | Sequence[Name]] | None


class Classes:
    """Says which classes a structure belongs to, and remembers what was asked."""

    def __init__(self, choice: Choice) -> None:
        self._chosen = None if choice is None else _parse(choice)
        self.is_chosen = choice is not None
        self._seen: dict[str, str] = {}  # each name as it was first spelled
        self._found: set[str] = set()

    def wants(self, *spellings: str) -> bool:
        """Whether a structure with these names belongs to any class."""
        return self._chosen is None or any(members & set(map(_plain, spellings)) for members in self._chosen.values())

    def members(self, name: str, *aliases: str) -> list[tuple[str, str]]:
        """The classes of a structure, each with the name under which it belongs to that.

        Case doesn't count. Under a choice it also answers to its aliases.
        """
        name = self._seen.setdefault(_plain(name), name)
        if self._chosen is None:
            return [(name, name)]
        own = [_plain(spelling) for spelling in (name, *aliases)]
        found = {title: one for one in own[::-1] for title, members in self._chosen.items() if one in members}
        self._found.update(found)
        return list(found.items())

    def of(self, name: str) -> list[str]:
        """The classes of a structure."""
        return [title for title, _ in self.members(name)]

    @staticmethod
    def is_value(name: str) -> bool:
        """Whether a name is that of a label map's value or a picture's colour."""
        return bool(re.fullmatch(r"-?\d+|#[0-9a-f]{6}", name))

    def has_a_value(self, title: str) -> bool:
        return any(map(self.is_value, self._chosen[title] if self._chosen else [title]))

    def names(self, origin: object, may_lack: Callable[[str], bool]) -> list[str]:
        """The classes in their order: as chosen; or else as they came, unless all are numbers.

        Raises if nothing has a chosen class, as when its name is misspelt, unless `may_lack` allows that.
        """
        seen = list(self._seen.values())
        if self._chosen is None:
            return sorted(seen, key=int) if all(name.isdecimal() for name in seen) else seen
        if seen and (absent := [title for title in self._chosen if title not in self._found and not may_lack(title)]):
            raise DicomprepError(
                printable(f"{origin} has nothing for the classes {absent}. {suggest(absent[0], seen, 60)} ")
                + "To merge names, write classes={'tumour': ['GTV-1', 'gtv_primary']}. "
                "If an absent structure is empty, pass absent='empty'."
            )
        return list(self._chosen)


def is_empty(absent: str) -> bool:
    """What `absent=` says of a structure that a file doesn't have."""
    return one_of("absent", absent, ("unknown", "empty")) == "empty"


def _plain(name: object) -> str:
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def several(names: Name | Iterable[Name]) -> list[Name]:
    return [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)


def _parse(choice: Name | Sequence[Name] | Mapping[str, Name | Sequence[Name]]) -> dict[str, set[str]]:
    pairs = list(choice.items()) if isinstance(choice, Mapping) else [(str(name), name) for name in several(choice)]
    chosen = {str(title): set(map(_plain, several(members))) for title, members in pairs}
    if not chosen or len(chosen) < len(pairs):
        raise SettingError(f"classes must name at least one class, and none twice, not {choice!r}.")
    return chosen
