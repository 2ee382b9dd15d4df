"""Pairing the lines of a table with the rows of a cache."""

import posixpath
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from dicomprep.cache.identity import patients
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels.keys import Key, rows_by_key, spell, without_suffix
from dicomprep.labels.names import Names
from dicomprep.labels.tables import Table, encoding_hint, unclosed_quote
from dicomprep.text import printable

Columns = str | Sequence[str] | None
#: What a table's column may be called for `on` to be found without being told, the finest first.
_USUAL_KEYS = {
    "path": ("path", "file path"),
    "stem": ("stem", "file name", "file"),
    "sop_uid": ("sop_uid", "SOPInstanceUID"),
    "series_uid": ("series_uid", "SeriesInstanceUID"),
    "study_uid": ("study_uid", "StudyInstanceUID"),
    "patient_id": ("patient_id",),
}
_FOOTER = re.compile(
    r"(grand |sub ?)?(totals?|totaux|totale|totaal|sum|summe|gesamt|count|mean|average)\W*", re.IGNORECASE
)


def as_list(given: Columns) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def likely_keys(on: Columns, key: Columns) -> list[str]:
    """The names that a table's key column may have."""
    return as_list(key) or [*as_list(on), *(name for names in _USUAL_KEYS.values() for name in names)]


class Matching:
    """A table without its footer, and the rows that each of its records names.

    Args:
        prefix: Is taken off the start of keys.
        separator: Keys end in this and a `suffix`, which is no part of them.
    """

    def __init__(
        self, cache: Cache, table: Table, on: Columns, key: Columns, prefix: str = "", separator: str | None = None
    ) -> None:
        cache.check_not_empty()
        self._cache = cache
        self.on, self._key = _key_columns(table, as_list(on), as_list(key))
        self._known = rows_by_key(cache, self.on)
        self._frames = cache.index["frame"].to_pylist()
        self._prefix = prefix.replace("\\", "/")
        self._separator = separator
        self._check_quotes(table)
        self.table = self._without_footer(table)
        self.keys = self._keys_of(self.table)
        self._check_folders()
        self._check_issuers()
        self.suffixes = [cell.rpartition(separator)[2] for cell in self.table.column(self._key[0])] if separator else []
        self.unmatched = list(dict.fromkeys(", ".join(key) for key in self.keys if key not in self._known))

    def _keys_of(self, table: Table) -> list[Key]:
        first, *others = (table.column(name) for name in self._key)
        if self._separator:
            first = [cell.rpartition(self._separator)[0] or cell for cell in first]
        if self._prefix:
            first = [cell.replace("\\", "/").removeprefix(self._prefix).lstrip("/") for cell in first]
        keys = [tuple(map(spell, self.on, cells)) for cells in zip(first, *others, strict=True)]
        return self._under_any_suffix(keys) if self.on == ["path"] else keys

    def _under_any_suffix(self, keys: list[Key]) -> list[Key]:
        """Annotators often work on pictures, so a/1.png names a/1.dcm if no other file is called a/1."""
        if all(key in self._known for key in keys):
            return keys
        namesakes = defaultdict(list)
        for known in self._known:
            namesakes[without_suffix(known[0])].append(known)
        found = (namesakes.get(without_suffix(key[0]), []) for key in keys)
        return [own[0] if len(own) == 1 else key for key, own in zip(keys, found, strict=True)]

    def _check_quotes(self, table: Table) -> None:
        """Two stray quotes make valid CSV of the lines between them, which then show by their keys."""
        for record, (_, cells) in enumerate(table.records):
            swallowed = (line for cell in cells if "\n" in cell for line in cell.split("\n")[1:])
            for line in swallowed:
                first, *rest = re.split(r"[,;\t|]", line)
                if rest and (spell(self.on[0], first),) in self._known:
                    raise unclosed_quote(table.at(record))

    def _check_folders(self) -> None:
        """Files of one name in different folders, as of two patients, must not be taken for one."""
        if self.on != ["stem"]:
            return
        paths = [spell("path", cell) for cell in self.table.column(self._key[0])]
        names = Names(self._cache, self._cache.rows.tolist()) if any("/" in path for path in paths) else None
        for record, (key, path) in enumerate(zip(self.keys, paths, strict=True)):
            if names and "/" in path and key in self._known and not names.allows(PurePath(path), self._known[key]):
                self.keys[record] = (path,)  # which is no stem, and so names no row
        first: dict[Key, str] = {}
        for key, path in zip(self.keys, paths, strict=True):
            if key in self._known and posixpath.dirname(first.setdefault(key, path)) != posixpath.dirname(path):
                raise DicomprepError(
                    printable(f"{self.table.origin} names {first[key]!r} and {path!r}, which have one stem. ")
                    + "Pass on='path'."
                )

    def _check_issuers(self) -> None:
        """A Patient ID alone doesn't name a patient if several issuers have given it."""
        if self.on != ["patient_id"]:
            return
        people = patients(self._cache)
        for key in set(self.keys):
            if len({people[row] for row in self._known.get(key, ())}) > 1:
                raise DicomprepError(
                    printable(f"{self.table.origin}: several issuers have given the Patient ID {key[0]!r}. ")
                    + "Join with on=('patient_id', 'issuer'), or on study_uid."
                )

    def _without_footer(self, table: Table) -> Table:
        keys = self._keys_of(table)
        totals = [key not in self._known and bool(_FOOTER.fullmatch(key[0])) for key in keys]
        nameless = [not any(key) for key in keys]
        for record in (record for record, lacks in enumerate(nameless) if lacks):
            if not any(map(_FOOTER.fullmatch, table.records[record][1])):
                warnings.warn(
                    printable(f"{table.at(record)} has no {self._key[0]}, so such lines are left out."), stacklevel=4
                )
                break
        return table.only(not total and not lacks for total, lacks in zip(totals, nameless, strict=True))

    def rows(self, key: Key) -> list[int]:
        """The rows of a key. A file's name must be that of one file only."""
        rows = self._known.get(key, [])
        if not {"path", "stem"}.isdisjoint(self.on) and len({self._frames[row] for row in rows}) < len(rows):
            paths = " and ".join(map(repr, self._cache.index["path"].take([rows[0], rows[-1]]).to_pylist()))
            raise DicomprepError(
                f"{self.table.origin}: {', '.join(key)!r} names different files, such as {paths}. "
                "Join on the whole path, an absolute one if there are several sources, or on sop_uid."
            )
        return rows

    def nothing_matches(self, what: str) -> DicomprepError:
        theirs = ", ".join(self.keys[0] if self.keys else ())
        ours = ", ".join(min(self._known, key=lambda key: len(key[0]), default=()))
        return DicomprepError(
            f"No {what} of {self.table.origin} matches a row. Its {', '.join(self._key)} looks like {theirs!r}, and "
            f"the cache's {', '.join(self.on)} like {ours!r}. {self._mend()}{encoding_hint(self.unmatched)}"
        )

    def _mend(self) -> str:
        for first, *others in self.keys[:1000]:
            for cut in (match.end() for match in re.finditer("/", first)):
                if (first[cut:], *others) in self._known:
                    return f"Pass prefix={self._prefix + first[:cut]!r}."
        return "Check on= and key=."


def _key_columns(table: Table, on: list[str], key: list[str]) -> tuple[list[str], list[str]]:
    if not on:
        named = table._replace(names=key) if key else table
        on = [column for column, names in _USUAL_KEYS.items() if any(map(named.has, names))][:1]
        if not on:
            raise SettingError(
                printable(f"Can't tell how the columns {', '.join(named.names)} of {table.origin} name a row. ")
                + "Pass on= (such as 'path', 'stem' or 'patient_id') and key= (the table's column)."
                + encoding_hint(table.names)
            )
    key = key or [next(filter(table.has, _USUAL_KEYS.get(name, ())), name) for name in on]
    if len(key) != len(on):
        raise SettingError(f"on names {len(on)} columns and key {len(key)}; they must pair up.")
    return on, key
