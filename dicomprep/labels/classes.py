"""`classes=`: choosing, ordering and merging the names that annotators gave."""

import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence

from dicomprep.errors import DicomprepError, SettingError, suggest
from dicomprep.text import printable

Name = str | int
#: Names to keep, in order; or for each class, the names that it is made of.
Choice = Name | Sequence[Name] | Mapping[str, Name | Sequence[Name]] | None


class Classes:
    """Says which classes a structure belongs to, and remembers what was asked."""

    def __init__(self, choice: Choice) -> None:
        self._chosen = None if choice is None else _parse(choice)
        self._seen: dict[str, None] = {}
        self._found: set[str] = set()

    def of(self, name: str, *aliases: str) -> list[str]:
        """The classes of a structure. Under a choice it also answers to its aliases, and case doesn't count."""
        self._seen[name] = None
        if self._chosen is None:
            return [name]
        own = {_plain(spelling) for spelling in (name, *aliases)}
        classes = [title for title, members in self._chosen.items() if own & members]
        self._found.update(classes)
        return classes

    def names(self, origin: object) -> list[str]:
        """The classes in their order: as chosen; or else as they came, unless all are numbers."""
        seen = list(self._seen)
        if self._chosen is None:
            return sorted(seen, key=int) if all(name.isdecimal() for name in seen) else seen
        absent = [title for title in self._chosen if title not in self._found]
        if absent and seen:
            message = printable(f"{origin} has nothing for the classes {absent}. {suggest(absent[0], seen, 60)}")
            if not self._found:
                raise DicomprepError(f"{message} To merge names, write classes={{'tumour': ['GTV-1', 'gtv_primary']}}.")
            warnings.warn(message, stacklevel=3)
        return list(self._chosen)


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
