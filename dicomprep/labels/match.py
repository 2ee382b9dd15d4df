"""The one matcher: which images a line of a table or a file of masks belongs to.

A table names its images by keys. A file of masks belongs to images by the first of these that applies:

1. The user's `ties=`.
2. For DICOM, the UIDs that it refers to, or else its frame of reference.
3. A pattern that its path fits. `patterns.py` has their syntax, and those that are tried by default.
4. If no path fits a pattern, the one series that `rows=` or the cache consists of.

All of them look values up in one `ImageIndex`. A value matches whole or not at all, and nothing is learnt from what the
cache's IDs look like. The grid of a label map only confirms a match, which `masks/placing.py` checks.
"""

import datetime
import posixpath
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import product, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dicomprep.cache.identity import patients
from dicomprep.cache.reader import Cache
from dicomprep.checks import suggest
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels.patterns import (
    LABEL_MAP_PATTERNS,
    PICTURE_PATTERNS,
    InFront,
    Pattern,
    case_folder,
    case_of,
    folded,
    has_mask_suffix,
    is_called_an_image,
    is_in_nnunet_folder,
    is_named_like_a_picture,
    is_short_number,
    named_folders,
    path_parts,
    without_mask_word,
    without_suffix,
)
from dicomprep.readers.sniff import FORMATS
from dicomprep.tables import Table, unclosed_quote
from dicomprep.text import printable

#: One name or several, as `on=`, `key=` and `pattern=` take them.
Names = str | Sequence[str] | None
#: The cells by which a line of a table names its images.
TableKey = tuple[str, ...]
#: The SOP Instance UID of an image, and one of its frames, from 0; or None for all of them.
Reference = tuple[str, int | None]

ASK_FOR_TIES = "if you know its images, say so with ties="

_WORD = re.compile(r"[^\W_]+")
_ID_COLUMNS = ("patient_id", "study_uid", "series_uid")
#: What a table's column may be called for `on` to follow from it, the most specific first.
_USUAL_KEYS = {
    "path": ("path", "file path"),
    "stem": ("stem", "file name", "file"),
    "sop_uid": ("sop_uid", "SOPInstanceUID"),
    "series_uid": ("series_uid", "SeriesInstanceUID"),
    "study_uid": ("study_uid", "StudyInstanceUID"),
    "patient_id": ("patient_id",),
}
_TOTAL = re.compile(
    r"(grand |sub ?)?(totals?|totaux|totale|totaal|sum|summe|gesamt|count|mean|average)\W*", re.IGNORECASE
)
_NO_ROWS: frozenset[int] = frozenset()


class PlacementError(DicomprepError):
    """A file of masks can't be placed. The message is a clause that says why, such as "it lies outside its images"."""


class NotAMask(PlacementError):
    """A file is of another kind, such as an image or a text. In a folder it is passed over without a warning."""


class FitsNoPattern(PlacementError):
    """A path fits no pattern. `rows` are those that it would name under the pattern that the message proposes."""

    def __init__(self, problem: str, rows: Set[int] = _NO_ROWS) -> None:
        super().__init__(problem)
        self.rows = rows


def as_list(given: Names) -> list[str]:
    """One name, several or none as a list."""
    return [given] if isinstance(given, str) else list(given or ())


def _in_all(sets: Iterable[Set[int]]) -> Set[int]:
    """The rows that all sets have. It takes the time of the smallest, so a folder called `ct` may hold a million."""
    rows, *others = sorted(sets, key=len)
    for other in others:
        rows = rows & other
    return rows


class _ImageFile(NamedTuple):
    """A path that a row's image has, or that a dropped copy of it had."""

    row: int
    root: str  #: the source
    path: str  #: within the source
    is_volume: bool  #: it holds several frames, or is no DICOM file

    @property
    def stem(self) -> str:
        return without_suffix(posixpath.basename(self.path))

    @property
    def whole_path(self) -> str:
        return posixpath.join(self.root, self.path)

    @property
    def case(self) -> str:
        return case_of(self.whole_path)


class _Lookup:
    """The rows that have each value of one kind. Case counts only where the cache has a value in two spellings."""

    def __init__(self, pairs: Iterable[tuple[str, int]]) -> None:
        self._rows: dict[str, list[int]] = defaultdict(list)
        for value, row in pairs:
            self._rows[value].append(row)
        self._sets: dict[str, Set[int]] = {}

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings = defaultdict(list)
        for value in self._rows:
            spellings[folded(value)].append(value)
        return spellings

    def example(self) -> str:
        """The shortest value, for a message."""
        return min(self._rows, key=len, default="")

    def rows(self, text: str) -> Set[int]:
        """The rows whose value is a text."""
        if text not in self._rows:
            spellings = self._spellings.get(folded(text), ())
            if len(spellings) != 1:
                return _NO_ROWS
            text = spellings[0]
        rows = self._rows[text]
        if len(rows) == 1:  # most files have one row, and a million sets of one aren't worth keeping
            return frozenset(rows)
        if text not in self._sets:
            self._sets[text] = frozenset(rows)
        return self._sets[text]


class ImageIndex:
    """Some rows of a cache, by the values that an annotation may call them by.

    A *kind* of value is an index column; `stem` or `folder` of the image's path; or `name`, which is any of the Patient
    ID, the UID of the study or the series, a folder on the image's path, and the stem or the case of a volume's file.
    The kind `patient` has only those names that stand for a patient, and `outermost` those that a path may begin with.

    Args:
        cache: The cache.
        rows: The rows that annotations may belong to.
    """

    def __init__(self, cache: Cache, rows: Iterable[int]) -> None:
        self.cache = cache
        self._rows = np.fromiter(rows, np.int64)
        self._roots = [root.rstrip("/") or root for root in cache.sources]
        self._columns: dict[str, list[Any]] = {}
        self._lookups: dict[str, _Lookup] = {}

    @cached_property
    def kinds(self) -> list[str]:
        """The kinds of value that `on=` may name. Patterns have `name` too."""
        return ["stem", "folder", *self.cache.index.column_names]

    def column(self, name: str) -> list[Any]:
        """An index column, with an entry for every row of the cache."""
        if name not in self._columns:
            self._columns[name] = self.cache.columns(name)[0].to_pylist()
        return self._columns[name]

    def path_of(self, rows: Iterable[int]) -> str:
        """The path of the first of some rows, for a message."""
        return self.column("path")[min(rows)]

    def example(self, kind: str) -> str:
        """A value of one kind, for a message."""
        return self._lookup(kind).example()

    def rows_with(self, kind: str, text: str) -> Set[int]:
        """The rows that have a value. A path may have another image suffix than its file, as a/1.png for a/1.dcm."""
        if kind in self._integer_columns and text.isdecimal():
            text = text.lstrip("0") or "0"
        rows = self._lookup(kind).rows(text)
        if not rows and kind == "path":
            return self._lookup("path without suffix").rows(without_suffix(text))
        if not rows and kind == "folder" and text.isdecimal():  # MIMIC-CXR keeps study 50414267 in s50414267
            return self._lookup(kind).rows(f"s{text}")
        return rows

    def rows_with_any(self, kind: str, texts: Iterable[str]) -> set[int]:
        """The rows that have one of some values."""
        return {row for text in texts for row in self.rows_with(kind, text)}

    def referenced(self, references: Iterable[Reference]) -> set[int]:
        """The rows of some images or frames that a DICOM file refers to."""
        frames = self.column("frame")
        return {
            row for uid, frame in references for row in self.rows_with("sop_uid", uid) if frame in (None, frames[row])
        }

    def pattern(self, text: str) -> Pattern:
        """A pattern whose placeholders stand for the values of these images."""
        return Pattern(text, self.kinds, self.rows_with)

    def rows_in_folders(self, values: Sequence[tuple[str, str]], in_front: InFront) -> Set[int]:
        """The rows that some values of a path name, together with the folders in front of them.

        Names such as `ct`, `2` and `1.dcm` recur among patients. So two things are asked of the path:

        - One of its parts identifies the patient or the image, as `P1` does in `P1/ct/3.png`.
        - The checked folders are names of those images too, up to a part that may stand behind anything.

        Args:
            values: Pairs of a kind and a text, in the order of the path.
            in_front: The folders in front of those.
        """
        folders = list(takewhile(lambda folder: self.rows_with("name", folder), in_front.folders))
        for used in range(len(folders), -1, -1):
            parts = [values[0], *(("name", folder) for folder in folders[:used])]
            named = [self.rows_with(*part) for part in (*values, *parts)]
            identified = [self._identified_by(*part) for part in parts]
            free = identified if used >= in_front.checked else [self._free_standing(*part) for part in parts]
            for pair in product(filter(None, identified), filter(None, free)):
                if rows := _in_all([*named, *pair]):
                    return rows
            if used and values[0][0] == "stem" and identified[-1]:
                break  # the folder is that of a patient who has no such image
        return _NO_ROWS

    def _identified_by(self, kind: str, text: str) -> Set[int]:
        """The rows that a value names without help. A stem does so unless stems recur, as those of slices do."""
        if kind == "name":
            return self.rows_with("patient", text)
        if kind == "stem" and self._stems_recur:
            return self._free_standing(kind, text)
        return _NO_ROWS if kind == "folder" and is_short_number(text) else self.rows_with(kind, text)

    def _free_standing(self, kind: str, text: str) -> Set[int]:
        """The rows that a value names behind any folder: it is an ID, a UID or the first part of their path."""
        if kind in ("stem", "sop_uid"):
            return self.rows_with("sop_uid", text) or self.rows_with("outermost stem", text)
        return _NO_ROWS if is_short_number(text) else self.rows_with("outermost", text)

    def patient_of(self, row: int) -> Hashable:
        """A key that is equal for the rows of one patient; or without a Patient ID, of one study or case."""
        if patient := self._patients[row] or self.column("study_uid")[row]:
            return patient
        file = self._files(row)[0]
        return case_folder(file.whole_path), file.case

    def series_of(self, row: int) -> Hashable:
        """A key that is equal for the rows of one series; or without a Series Instance UID, of one file."""
        return self.patient_of(row), self.column("series_uid")[row] or self.file_of(row)

    def file_of(self, row: int) -> tuple[int, str]:
        """A key that is equal for the frames of one file."""
        return self.column("source")[row], self.column("path")[row]

    def image_of(self, row: int) -> Hashable:
        """A key that is equal for the frames of one file, and for the files that are nnU-Net's channels of one case."""
        file = self._files(row)[0]
        return self.patient_of(row) if file.is_volume and is_in_nnunet_folder(file.whole_path) else self.file_of(row)

    def are_of_one_patient(self, rows: Iterable[int]) -> bool:
        """Whether some rows all have the same `patient_of`."""
        return self.two_that_differ(rows, self.patient_of) is None

    def two_that_differ(self, rows: Iterable[int], key: Callable[[int], Hashable]) -> str | None:
        """The paths of two rows that have different keys, as "a and b"; or None if all have the same."""
        remaining = iter(rows)
        first = next(remaining, None)
        if first is None:
            return None
        expected = key(first)
        other = next((row for row in remaining if key(row) != expected), None)
        return None if other is None else " and ".join(self.path_of([row]) for row in sorted((first, other)))

    @cached_property
    def _patients(self) -> Sequence[Hashable]:
        return patients(self.cache)

    @cached_property
    def _integer_columns(self) -> set[str]:
        return {field.name for field in self.cache.index.schema if pa.types.is_integer(field.type)}

    def _lookup(self, kind: str) -> _Lookup:
        if kind not in self._lookups:
            pairs = ((value, row) for row in self._rows.tolist() for value in self._values(kind, row) if value)
            self._lookups[kind] = _Lookup(pairs)
        return self._lookups[kind]

    def _values(self, kind: str, row: int) -> set[str]:
        """The values of one kind that a row has."""
        if kind in ("name", "patient", "outermost"):
            of_path = {"name": self._names, "patient": self._patient_names, "outermost": self._outermost}[kind]
            return {self.column(name)[row] for name in _ID_COLUMNS}.union(*map(of_path, self._files(row)))
        if kind == "outermost stem":
            return {file.stem for file in self._files(row) if not self._folders(file)}
        if kind in ("path", "path without suffix"):
            paths = {path for file in self._files(row) for path in (file.path, file.whole_path)}
            return paths if kind == "path" else set(map(without_suffix, paths))
        if kind == "stem":
            return {file.stem for file in self._files(row)}
        if kind == "folder":
            return {posixpath.basename(posixpath.dirname(file.whole_path)) for file in self._files(row)}
        value = self.column(kind)[row]
        if isinstance(value, datetime.date):
            return {value.isoformat(), value.strftime("%Y%m%d")}
        return set() if value is None else {str(value).strip()}

    def _names(self, file: _ImageFile) -> list[str]:
        """What a file's path adds to `name`: its folders, and for a volume its stem and its case."""
        above = named_folders(file.root)[-1:]  # which is the parent of a source that is called `images`
        folders = [*above, *self._source_folder(file), *named_folders(posixpath.dirname(file.path))]
        return [*folders, file.stem, file.case] if file.is_volume else folders

    def _patient_names(self, file: _ImageFile) -> list[str]:
        """Those of a file's names that stand for its patient.

        The patient's folder is the one that is called by their ID or case; or else the outermost that holds only them.
        So neither a site that has one patient, nor a folder `venous` that only one has, passes for a patient.
        """
        folders = named_folders(posixpath.dirname(file.path))
        of_volume = [file.stem, file.case] if file.is_volume and file.case else []
        called = {folded(name) for name in (self.column("patient_id")[file.row], *of_volume[1:]) if name}
        if not called.isdisjoint(map(folded, folders)):
            return of_volume
        if file.is_volume and not file.case and folders:  # as in s0001/ct.nii.gz
            return [folders[-1]]
        has_one = [len(self._patients_in[file.root, folders[:depth]]) == 1 for depth in range(len(folders) + 1)]
        outermost = [folder for folder, is_so in zip(folders, has_one[1:], strict=True) if is_so][:1]
        if has_one[0]:  # the source itself is the patient's folder
            return [*of_volume, *self._source_folder(file), *outermost[: len(self._roots) == 1]]
        return [*of_volume, *outermost]

    def _outermost(self, file: _ImageFile) -> list[str]:
        """The names that a file's path begins with, with or without its source's folder."""
        return [*self._source_folder(file), *(self._folders(file)[:1] or [file.stem, file.case])]

    def _folders(self, file: _ImageFile) -> Sequence[str]:
        """The folders of a file's path. With several sources, they begin with the source's, unless that is `images`."""
        source = posixpath.basename(file.root) if len(self._roots) > 1 else ""
        return named_folders(posixpath.join(source, posixpath.dirname(file.path)))

    def _source_folder(self, file: _ImageFile) -> Sequence[str]:
        """The name of a file's source. Several sources may differ only in their parents, as a/ct and b/ct do."""
        return named_folders("/".join(file.root.split("/")[-2 if len(self._roots) > 1 else -1 :]))

    def _files(self, row: int) -> list[_ImageFile]:
        """The file of a row, and then the copies of it that the ingest dropped."""
        file = self.file_of(row)
        places = [file, *self._copies.get(file, ())]
        return [_ImageFile(row, self._roots[source], path, file in self._volumes) for source, path in places]

    @cached_property
    def _patients_in(self) -> dict[tuple[str, tuple[str, ...]], set[Hashable]]:
        """The patients under each folder of each source."""
        found = defaultdict(set)
        for row in self._rows.tolist():
            patient = self.patient_of(row)
            for file in self._files(row):
                folders = named_folders(posixpath.dirname(file.path))
                for depth in range(len(folders) + 1):
                    found[file.root, folders[:depth]].add(patient)
        return found

    @cached_property
    def _volumes(self) -> set[tuple[int, str]]:
        frames = self.column("frame")
        encodings = self.column("encoding")
        return {self.file_of(row) for row in self._rows.tolist() if frames[row] or encodings[row] in FORMATS}

    @cached_property
    def _copies(self) -> dict[tuple[int, str], list[tuple[int, str]]]:
        copies = defaultdict(list)
        for copy in self.cache.skipped.select(["source", "path", "duplicate_of"]).drop_null().to_pylist():
            copies[self.file_of(copy["duplicate_of"])].append((copy["source"], copy["path"]))
        return copies

    @cached_property
    def _stems_recur(self) -> bool:
        files = {self.file_of(row) for row in self._rows.tolist()}
        return len({without_suffix(posixpath.basename(path)) for _, path in files}) < len(files)


def _fit(patterns: Sequence[Pattern], parts: Sequence[str], index: ImageIndex, among: Set[int]) -> tuple[Set[int], str]:
    """The rows and the class that a path names by the first of the user's patterns that it fits.

    A pattern without a placeholder for images gives `among`. Raises if the path reads in two ways.
    """
    for pattern in patterns:
        readings = pattern.readings(parts)
        named = [_in_all([index.rows_with(*value) for value in reading.values] or [among]) for reading in readings]
        fitting = [(rows, reading.class_name) for rows, reading in zip(named, readings, strict=True) if rows]
        if fitting:
            return _agreed(index, [rows for rows, _ in fitting]), fitting[0][1]
    return _NO_ROWS, ""


def _agreed(index: ImageIndex, named: Sequence[Set[int]]) -> Set[int]:
    """The rows that all readings of a path name. Raises `PlacementError` if there are none."""
    rows = _in_all(named)
    if not rows:
        paths = " and ".join(dict.fromkeys(map(index.path_of, named)))
        raise PlacementError(f"its path can be read in two ways, as of {paths}; give a pattern= that leaves one")
    return rows


class _Proposal(NamedTuple):
    """A pattern that a path would fit. It is only ever shown to the user, who knows whether the name in it is meant."""

    pattern: str
    rows: Set[int]  #: that it would give
    is_by_id: bool  #: it goes by a Patient ID or a UID, and not by a name or a short number that may be there by chance


def _near_parts(parts: Sequence[str]) -> list[str]:
    """The end of a path, in which a name may say whose the file is: three folders and the stem."""
    return [*parts[-4:-1], without_suffix(parts[-1])]


def _proposal(index: ImageIndex, parts: Sequence[str], is_picture: bool) -> _Proposal | None:
    """A pattern under which a path would name one patient, or for a picture one image."""
    near = _near_parts(parts)
    last = len(near) - 1
    kinds = (*_ID_COLUMNS, "study_date", "name")
    names = [mention for part, text in enumerate(near) for mention in _mentions(index, kinds, part, text)]
    names.sort(key=lambda mention: (mention.kind not in _ID_COLUMNS, -len(mention.text)))
    folders = [name for name in names if name.part < last and name.text == near[name.part]]
    names = [name for name in names if name.kind != "study_date"]
    if is_picture:
        images = list(_mentions(index, ("stem", "sop_uid"), last, near[last]))
        numbers = list(_mentions(index, ("instance_number",), last, near[last]))
        pairs = [[name, image] for image in images + numbers for name in names if not name.overlaps(image)]
        candidates = [*(pair for pair in pairs if pair[0].kind in _ID_COLUMNS), *([image] for image in images), *pairs]
    else:
        candidates = [[name, folder] for name in names[:1] for folder in folders if not name.overlaps(folder)]
    for mentions in [*candidates, *([name] for name in names)]:
        rows = _in_all(mention.rows for mention in mentions)
        if rows and not index.two_that_differ(rows, index.file_of if is_picture else index.patient_of):
            is_by_id = mentions[0].kind in (*_ID_COLUMNS, "sop_uid") and not is_short_number(mentions[0].text)
            return _Proposal(_pattern_with(near, mentions, is_picture), rows, is_by_id)
    return None


class _Mention(NamedTuple):
    """A run of words in one part of a path that is a value of the index."""

    kind: str
    text: str
    rows: Set[int]
    part: int
    start: int
    end: int

    def overlaps(self, other: "_Mention") -> bool:
        return self.part == other.part and self.start < other.end and other.start < self.end


def _mentions(index: ImageIndex, kinds: Sequence[str], part: int, text: str) -> Iterator[_Mention]:
    """The runs of words in a text that are values of one of some kinds, the longest first."""
    words = list(_WORD.finditer(text))
    for length in range(len(words), 0, -1):
        for first, last in zip(words, words[length - 1 :], strict=False):
            value = text[first.start() : last.end()]
            if kind := next((kind for kind in kinds if index.rows_with(kind, value)), None):
                yield _Mention(kind, value, index.rows_with(kind, value), part, first.start(), last.end())


def _pattern_with(parts: Sequence[str], mentions: Sequence[_Mention], is_picture: bool) -> str:
    """A path as a pattern, with a placeholder for each mention, and `{class}` for the rest of a label map's name."""
    first = min(mention.part for mention in mentions)
    texts = []
    for number, text in list(enumerate(parts))[first:]:
        for mention in sorted((m for m in mentions if m.part == number), key=lambda mention: -mention.start):
            text = f"{text[: mention.start]}{{{mention.kind}}}{text[mention.end :]}"
        texts.append(text if text != parts[number] else "*")
    if not is_picture and without_mask_word(parts[-1]):
        texts[-1] = re.sub(r"^\*$|(?<=\}[ _.-])[^{}]+$", "{class}", texts[-1])
    return "/".join(texts)


def likely_keys(on: Names, key: Names) -> list[str]:
    """The names that a table's key column may have, which help to find its header."""
    return as_list(key) or [*as_list(on), *(name for names in _USUAL_KEYS.values() for name in names)]


class TableMatch:
    """The rows that each line of a table names.

    Args:
        index: The images.
        table: The table, which may end in a line of totals.
        on: The kinds of value that its keys are; by default they follow from its columns' names.
        key: Its columns that hold those values.
        pattern: In place of `on`, patterns that the keys fit as paths do.
        prefix: Is taken off the start of keys.
        separator: Keys end in this and a suffix, which is no part of them.

    Attributes:
        table: The table without its totals, and without lines that have no key.
        on: The kinds of value that its keys are.
        keys: The key of each record of `table`. Records that name the same images in other spellings have one key.
        suffixes: With a `separator`, what follows it in each record.
        unmatched: The keys that name no row, as text.
    """

    def __init__(
        self,
        index: ImageIndex,
        table: Table,
        on: Names,
        key: Names,
        pattern: Names = None,
        prefix: str = "",
        separator: str | None = None,
    ) -> None:
        index.cache.check_not_empty()
        self._index = index
        self._patterns = _table_patterns(index, pattern, on)
        self.on, self._columns = _key_columns(index, table, as_list(on), as_list(key), self._patterns)
        self._prefix = prefix.replace("\\", "/")
        self._separator = separator
        self._check_quotes(table)
        written = self._keys_of(table)
        self._rows = {key: self._look_up(table, key) for key in dict.fromkeys(written)}
        is_kept = self._names_something(table, written)
        self.table = table.only(is_kept)
        spellings: dict[Hashable, TableKey] = {}
        one_spelling = {key: spellings.setdefault(self._meaning(key), key) for key in self._rows}
        self.keys = [one_spelling[key] for key, keep in zip(written, is_kept, strict=True) if keep]
        self._check_folders()
        self.suffixes = [cell.rpartition(separator)[2] for cell in self.table.column(self._columns[0]) if separator]
        self.unmatched = [", ".join(key) for key in dict.fromkeys(self.keys) if not self._rows[key]]

    def rows(self, key: TableKey) -> list[int]:
        """The rows of a key, rising."""
        return self._rows[key]

    def nothing_matches(self, what: str) -> DicomprepError:
        """The error for a table of which no line names a row. `what` is what a line holds, such as "label"."""
        theirs = ", ".join(self.keys[0] if self.keys else ())
        ours = ", ".join(map(self._index.example, self.on))
        return DicomprepError(
            f"{self.table.origin}: no {what} matches a row. Its {', '.join(self._columns)} looks like {theirs!r}, "
            f"and the cache's {', '.join(self.on)} like {ours!r}. {self._mend()}"
        )

    def _keys_of(self, table: Table) -> list[TableKey]:
        first, *others = (table.column(name) for name in self._columns)
        if self._separator:
            first = [cell.rpartition(self._separator)[0] or cell for cell in first]
        if self._prefix:
            first = [cell.replace("\\", "/").removeprefix(self._prefix).lstrip("/") for cell in first]
        kinds = ["path"] if self._patterns else self.on
        return [tuple(map(_spelled, kinds, cells)) for cells in zip(first, *others, strict=True)]

    def _look_up(self, table: Table, key: TableKey) -> list[int]:
        """The rows of a key. Raises if it is meant for one file or one patient, and names several."""
        index = self._index
        if not all(key):
            return []
        if self._patterns:
            try:
                rows, _ = _fit(self._patterns, path_parts(key[0]), index, _NO_ROWS)
            except PlacementError as problem:
                raise DicomprepError(printable(f"{table.origin}, {key[0]!r}: {problem}.")) from None
        else:
            rows = _in_all(map(self._rows_of_cell, self.on, key))
        if {"path", "stem", "sop_uid", "series_uid", "row"}.isdisjoint(self.on):
            rows = {row for row in rows if index.column("modality")[row] != "SEG"}  # a patient's label isn't a mask's
        if not {"path", "stem"}.isdisjoint(self.on) and (files := index.two_that_differ(rows, index.file_of)):
            raise DicomprepError(
                printable(f"{table.origin}: {', '.join(key)!r} names different files, such as {files}. ")
                + "Join on the whole path, an absolute one if there are several sources, or on sop_uid."
            )
        if self.on in (["patient_id"], ["name"]) and not index.are_of_one_patient(rows):
            raise DicomprepError(
                printable(f"{table.origin}: {key[0]!r} names several patients, as when several issuers give one ID. ")
                + "Join with on=('patient_id', 'issuer'), or on study_uid."
            )
        return sorted(rows)

    def _rows_of_cell(self, kind: str, cell: str) -> Set[int]:
        """The rows of one cell of a key. A stem or a folder may be written with the folders in front of it."""
        if kind not in ("stem", "folder") or "/" not in cell:
            return self._index.rows_with(kind, cell)
        parts = cell.split("/")
        return self._index.rows_in_folders([(kind, without_suffix(parts[-1]))], InFront.of(parts, 1, len(parts)))

    def _meaning(self, key: TableKey) -> Hashable:
        """What is equal for two keys that differ only in their case or suffix, and name the same images."""
        return tuple(folded(without_suffix(cell)) for cell in key), tuple(self._rows[key][:1]) or key

    def _names_something(self, table: Table, keys: list[TableKey]) -> list[bool]:
        """For each record, whether it has a key, and is no line of totals. It warns of the first without a key."""
        for record, key in enumerate(keys):
            if not any(key) and not any(map(_TOTAL.fullmatch, table.records[record][1])):
                problem = f"{table.at(record)} has no {self._columns[0]}, so such lines are left out."
                warnings.warn(printable(problem), stacklevel=4)
                break
        return [bool(self._rows[key]) or (any(key) and not _TOTAL.fullmatch(key[0])) for key in keys]

    def _check_quotes(self, table: Table) -> None:
        """Raise if two stray quotes have made one cell of the lines between them, which then show by their keys."""
        for record, (_, cells) in enumerate(table.records):
            for line in (line for cell in cells if "\n" in cell for line in cell.split("\n")[1:]):
                first, *rest = re.split(r"[,;\t|]", line)
                if rest and self._index.rows_with(self.on[0], _spelled(self.on[0], first)):
                    raise unclosed_quote(table.at(record))

    def _check_folders(self) -> None:
        """Raise if files of one stem in two folders, as of two patients, name the same image."""
        first: dict[int, str] = {}
        for key in dict.fromkeys(self.keys) if self.on == ["stem"] and not self._patterns else ():
            for row in self._rows[key][:1]:
                other = first.setdefault(row, key[0])
                if other != key[0] and len({without_suffix(posixpath.basename(path)) for path in (other, key[0])}) == 1:
                    raise DicomprepError(
                        printable(f"{self.table.origin} names {other!r} and {key[0]!r}, which have one stem. ")
                        + "Pass on='path'."
                    )

    def _mend(self) -> str:
        """A sentence that proposes the setting under which some key would match."""
        cells = [key[0] for key in self.keys[:100]]
        for cell in cells if self.on[0] == "path" else ():
            for cut in (slash.end() for slash in re.finditer("/", cell)):
                if self._index.rows_with("path", cell[cut:]):
                    return f"Pass prefix={self._prefix + cell[:cut]!r}."
        for cell in cells:
            if proposal := _proposal(self._index, path_parts(cell), is_picture=True):
                return f"If {cell!r} means {self._index.path_of(proposal.rows)}, pass pattern={proposal.pattern!r}."
        return "Check on=, key= and pattern=."


def _spelled(kind: str, cell: str) -> str:
    """A cell of a key as the index spells values of its kind."""
    cell = cell.strip()
    if kind not in ("path", "stem", "folder") or not cell:
        return cell
    path = posixpath.normpath(cell.replace("\\", "/"))
    return without_suffix(path) if kind == "stem" and "/" not in path else path


def _table_patterns(index: ImageIndex, given: Names, on: Names) -> list[Pattern]:
    patterns = [index.pattern(text) for text in as_list(given)]
    if patterns and on:
        raise SettingError("on= and pattern= both say what a key is. Give one of them.")
    for pattern in patterns:
        if pattern.has_class or not pattern.kinds:
            raise SettingError(
                f"For a table, the pattern {pattern.text!r} needs a placeholder such as {{stem}}, and no {{class}}."
            )
    return patterns


def _key_columns(
    index: ImageIndex, table: Table, on: list[str], key: list[str], patterns: list[Pattern]
) -> tuple[list[str], list[str]]:
    """The kinds of value that a table's keys are, and the columns that hold them."""
    if not on and not (patterns and key):
        named = table._replace(names=key) if key else table
        on = [kind for kind, names in _USUAL_KEYS.items() if any(map(named.has, names))][:1]
        if not on:
            raise SettingError(
                printable(f"Can't tell how the columns {', '.join(named.names)} of {table.origin} name a row. ")
                + "Pass on= (such as 'path', 'stem' or 'patient_id') and key= (the table's column)."
            )
    for kind in on:
        if kind not in index.kinds:
            raise SettingError(
                f"on can't be {kind!r}. {suggest(kind, index.kinds, 0)} Name an index column, 'stem' or 'folder'."
            )
    key = key or [next(filter(table.has, _USUAL_KEYS.get(kind, ())), kind) for kind in on]
    if len(key) != (1 if patterns else len(on)):
        raise SettingError(f"key names {len(key)} columns. It needs one for each of on=, or one for a pattern.")
    return (list(dict.fromkeys(kind for pattern in patterns for kind in pattern.kinds)) if patterns else on), key


class Uids(NamedTuple):
    """What an RTSTRUCT or a SEG says about the images that it annotates."""

    drawn_on: frozenset[Reference] = frozenset()  #: the images that its contours or frames refer to
    listed: frozenset[Reference] = frozenset()  #: the images that the file as a whole refers to
    series: frozenset[str] = frozenset()
    frames_of_reference: frozenset[str] = frozenset()
    patient_id: str | None = None
    issuer: str | None = None


class Match(NamedTuple):
    """The images that a file of masks belongs to, and what its path says about its structures.

    Attributes:
        rows: The images. For a label map they are candidates, among which its grid chooses.
        evidence: "ties", "images", "series", "frame of reference", "name" or "rows", as the report has it.
        class_name: What `{class}` stands for in its path, if anything.
        file_name: For a file that is matched without its path, its name, such as "liver".
        folder_name: The nearest folder that names no image, such as the "liver" of `liver/P1.nii.gz`.
    """

    rows: Set[int]
    evidence: str
    class_name: str = ""
    file_name: str = ""
    folder_name: str = ""


class MaskMatcher:
    """Finds the images of each file of one join, by the rule at the top of this module.

    It looks among all images of the cache, even if only some are wanted, so that no file passes for another patient's.

    Args:
        index: The images.
        wanted: The rows that `rows=` chose.
        depths: For each file, how many parts of its path lie below the folder that all of the source is in.
        ties: The rows of each file that the user tied.
        pattern: The user's patterns, which replace the usual ones.
    """

    def __init__(
        self,
        index: ImageIndex,
        wanted: Set[int],
        depths: Mapping[Path, int],
        ties: Mapping[Path, Set[int]],
        pattern: Names,
    ) -> None:
        self._index = index
        self._wanted = wanted
        self._depths = depths
        self._ties = ties
        self._patterns = [index.pattern(text) for text in as_list(pattern)]
        self._label_map_patterns = [index.pattern(text) for text in LABEL_MAP_PATTERNS]
        self._picture_patterns = [index.pattern(text) for text in PICTURE_PATTERNS]
        self._in_folders = lru_cache(maxsize=64)(index.rows_in_folders)  # the files of a folder all ask about it
        self._is_one_series = not index.two_that_differ(wanted, index.series_of)
        #: Whether the user has named a single file, and chosen a single series for it.
        self.is_one_to_one = self._is_one_series and len(depths) == 1
        for given in self._patterns:
            if not given.kinds and not self._is_one_series:
                raise SettingError(
                    f"The pattern {given.text!r} doesn't say whose a file is. Add a placeholder such as "
                    "{patient_id}, or choose one stack with rows=."
                )
        self._by_path = {path: self._try_path(path) for path in depths if has_mask_suffix(path) and path not in ties}
        self._some_path_fits = any(isinstance(found, Match) for found in self._by_path.values())
        self._is_all_of_one_series = self._is_one_series and not self._patterns and not self._are_of_a_cohort()

    def match(self, path: Path, uids: Uids | None, is_flat: bool) -> Match:
        """The images of a file. Raises `PlacementError`.

        Args:
            path: One of the join's files.
            uids: What it refers to, if it is DICOM.
            is_flat: Whether it has no place in the patient, and so lies on single images.
        """
        if path in self._ties:
            return self._within(self._ties[path], "ties", path, uids, is_flat)
        if uids is not None:
            return self._by_uids(path, uids, is_flat)
        found = self._by_path[path] if path in self._by_path else self._try_path(path)
        if isinstance(found, PlacementError):
            raise found
        if found:
            return found._replace(rows=self._of_one_image(found.rows) if is_flat else found.rows)
        if self._is_all_of_one_series and not InFront.of(path.parts, 1, self._depths[path]).checked:
            return self._within(self._wanted, "rows", path, None, is_flat)
        raise self._fits_no_pattern(path, is_flat)

    def match_unreadable(self, path: Path, uids: Uids | None) -> Match | None:
        """The images that a damaged file was meant for, as far as its path or what is left of its header tells."""
        for stated in dict.fromkeys([uids, None]):
            with suppress(PlacementError):
                return self.match(path, stated, is_flat=is_named_like_a_picture(path))
        return None

    def _are_of_a_cohort(self) -> bool:
        """Whether the paths tell patients apart, so that a single series can't have all the files.

        They do if one fits a pattern or lies in `labelsTr`; if one holds another patient's name; or if only some hold
        this patient's.
        """
        if self._some_path_fits or any(is_in_nnunet_folder(path.as_posix()) for path in self._by_path):
            return True
        mentioned = {self._patients_mentioned(path) for path in self._by_path}
        return len(mentioned) > 1 or not set().union(*mentioned) <= set(map(self._index.patient_of, self._wanted))

    def _patients_mentioned(self, path: Path) -> frozenset[Hashable]:
        """The patients whose name stands in the end of a path. A short number counts only at the start of a part."""
        near = _near_parts(path.parts)
        mentions = (mention for text in near for mention in _mentions(self._index, ["patient"], 0, text))
        meant = (mention for mention in mentions if not mention.start or not is_short_number(mention.text))
        return frozenset(self._index.patient_of(min(m.rows)) for m in meant if self._index.are_of_one_patient(m.rows))

    def _try_path(self, path: Path) -> Match | PlacementError | None:
        """What a path names, if anything; or why it can't be used."""
        try:
            return self._by_users_pattern(path) if self._patterns else self._by_usual_patterns(path)
        except PlacementError as problem:
            return problem

    def _by_users_pattern(self, path: Path) -> Match | None:
        parts = path_parts(path.as_posix())
        rows, class_name = _fit(self._patterns, parts, self._index, self._wanted)
        if not rows:
            return None
        if not self._index.are_of_one_patient(rows):
            raise self._fits_several("patients", rows, self._index.patient_of)
        return Match(rows, "name", class_name)

    def _by_usual_patterns(self, path: Path) -> Match | None:
        """What the usual patterns say of a path. All that fit must agree, and the first gives the class."""
        if self._depths[path] > 1 and is_called_an_image(path):
            raise NotAMask("it lies in a folder of images")
        parts = path_parts(path.as_posix())
        stem = without_suffix(parts[-1])
        spellings = [[*parts[:-1], stem], [*parts[:-1], without_mask_word(stem)]]
        matches = []
        of_several: Set[int] = _NO_ROWS
        for pattern in self._picture_patterns if is_named_like_a_picture(path) else self._label_map_patterns:
            for reading in next(filter(None, map(pattern.readings, spellings)), []):
                in_front = InFront.of(parts, reading.length, self._depths[path])
                rows = self._in_folders(reading.values, in_front)
                if rows and self._index.are_of_one_patient(rows):
                    class_name = without_mask_word(reading.class_name)
                    matches.append(Match(rows, "name", class_name, folder_name=self._folder_name(in_front)))
                elif rows and not pattern.has_class:
                    of_several = rows
        if matches:
            return matches[0]._replace(rows=_agreed(self._index, [match.rows for match in matches]))
        if of_several and not self._is_one_series:
            raise self._fits_several("patients", of_several, self._index.patient_of)
        return None

    def _folder_name(self, in_front: InFront) -> str:
        """The nearest folder that names no image, of those within the source; or else the source's."""
        folders = in_front.folders[: max(in_front.checked, 1)]
        return next((without_mask_word(name) for name in folders if not self._index.rows_with("name", name)), "")

    def _of_one_image(self, rows: Set[int]) -> Set[int]:
        """The rows of a picture, which must be of one image."""
        rows = rows & self._wanted or rows
        if self._index.two_that_differ(rows, self._index.image_of):
            raise self._fits_several("images", rows, self._index.image_of)
        return rows

    def _within(self, rows: Set[int], evidence: str, path: Path, uids: Uids | None, is_flat: bool) -> Match:
        """A file's images among those that the user chose for it. It may still name its phase, or its slice."""
        index = self._index
        parts = path_parts(path.as_posix())
        stem = without_mask_word(without_suffix(parts[-1]))
        match = Match(
            rows, evidence, file_name=stem, folder_name=self._folder_name(InFront.of(parts, 1, self._depths[path]))
        )
        readings = [reading for pattern in self._patterns for reading in pattern.readings(parts)]
        if readings:
            match = match._replace(class_name=readings[0].class_name)
        if uids is not None:
            referenced = rows & self._referenced(uids)
            series = set(map(index.series_of, referenced))
            return Match(referenced | {row for row in rows if index.series_of(row) not in series}, evidence)
        if not is_flat:
            return match
        for name in (parts[-1], stem):
            readings += [reading for pattern in self._picture_patterns for reading in pattern.readings([name])]
        named = (_in_all([rows, *(index.rows_with(*value) for value in reading.values)]) for reading in readings)
        if images := next(filter(None, named), None):
            match = match._replace(rows=images, file_name="")
        elif evidence == "rows" and not self.is_one_to_one:
            raise self._fits_no_pattern(path, is_flat)
        if index.two_that_differ(match.rows, index.file_of):
            raise PlacementError("it is meant for several images, and has the name of none; give it one row with ties=")
        return match

    def _referenced(self, uids: Uids) -> set[int]:
        return self._index.referenced(uids.drawn_on) or self._index.referenced(uids.listed)

    def _by_uids(self, path: Path, uids: Uids, is_flat: bool) -> Match:
        """The images or the series that a file refers to; or if those aren't wanted, its frame of reference."""
        index = self._index
        images = self._of_its_patient(self._referenced(uids), uids)
        series = self._of_its_patient(index.rows_with_any("series_uid", uids.series), uids)
        if images and series and images.isdisjoint(series):
            raise PlacementError(
                f"it refers to {index.path_of(images)}, but to the series of {index.path_of(series)}; {ASK_FOR_TIES}"
            )
        match = Match(images, "images") if images else Match(series, "series")
        if not is_flat:
            self._check_frame_of_reference(match.rows, uids)
            series_uids = {index.column("series_uid")[row] for row in match.rows} - {None}
            if self._wanted.isdisjoint(index.rows_with_any("series_uid", series_uids)):
                match = self._by_frame_of_reference(match, uids)
        if not match.rows:
            raise PlacementError(
                f"it matches no series: it names none of the cache, and has another frame of reference; {ASK_FOR_TIES}"
            )
        if not index.are_of_one_patient(match.rows):  # careless anonymisers give many patients one UID
            match = match._replace(rows=self._by_path_among(match.rows, path))
        return match

    def _check_frame_of_reference(self, rows: Set[int], uids: Uids) -> None:
        for row in rows if uids.frames_of_reference else ():
            if self._index.column("frame_of_reference_uid")[row] not in (None, *uids.frames_of_reference):
                raise PlacementError(
                    f"it has another frame of reference than its images, such as {self._index.path_of([row])}; "
                    + ASK_FOR_TIES
                )

    def _by_frame_of_reference(self, referred: Match, uids: Uids) -> Match:
        """The series in a file's frame of reference, in place of those that it refers to, if any."""
        index = self._index
        in_frame = self._of_its_patient(index.rows_with_any("frame_of_reference_uid", uids.frames_of_reference), uids)
        rows = {row for row in in_frame if "localizer" not in index.column("flags")[row]}
        if not referred.rows:
            return Match(rows, "frame of reference")
        is_same_patient = set(map(index.patient_of, rows)) == set(map(index.patient_of, referred.rows))
        wanted = rows & self._wanted
        return Match(wanted, "frame of reference") if is_same_patient and wanted else referred

    def _of_its_patient(self, rows: set[int], uids: Uids) -> set[int]:
        """Those of some rows whose Patient ID and issuer don't contradict a file's. Raises if all do."""
        agreeing = rows
        for name, stated in (("patient_id", uids.patient_id), ("issuer", uids.issuer)):
            if stated:
                agreeing = {row for row in agreeing if self._index.column(name)[row] in (stated, None)}
        if rows and not agreeing:
            raise PlacementError(
                f"it has the UIDs of {self._index.path_of(rows)}, but another Patient ID or issuer; {ASK_FOR_TIES}"
            )
        return agreeing

    def _by_path_among(self, rows: Set[int], path: Path) -> Set[int]:
        """Of the rows of several patients, those that a file's path names, or that the user chose for it alone."""
        named = self._try_path(path)
        chosen = named.rows if isinstance(named, Match) else self._wanted if self.is_one_to_one else _NO_ROWS
        if rows.isdisjoint(chosen):
            raise self._fits_several("patients", rows, self._index.patient_of)
        return rows & chosen

    def _fits_several(self, what: str, rows: Set[int], key: Callable[[int], Hashable]) -> PlacementError:
        return PlacementError(
            f"it fits several {what}, such as {self._index.two_that_differ(rows, key)}; "
            "give a pattern= that tells them apart, or say which with ties="
        )

    def _fits_no_pattern(self, path: Path, is_picture: bool) -> FitsNoPattern:
        """The error for a path that names nobody, with the pattern that it would fit.

        Where other files have fitted, this one is most likely a stranger's. Then only an ID or a UID is proposed.
        """
        tried = ", ".join(repr(pattern.text) for pattern in self._patterns) or "the usual patterns"
        problem = f"it matches no image by {tried}"
        proposal = _proposal(self._index, path_parts(path.as_posix()), is_picture)
        if proposal and (proposal.is_by_id or not self._some_path_fits):
            image = self._index.path_of(proposal.rows)
            mend = f"if it is of {image}, pass pattern={proposal.pattern!r}, or else use ties="
            return FitsNoPattern(f"{problem}; {mend}", proposal.rows if proposal.is_by_id else _NO_ROWS)
        if is_picture and self._index.rows_with("stem", without_suffix(path.name)):
            problem += ": several images may be named like it, and its folder names none that has such a file"
        if self._is_one_series and not is_picture and not self._some_path_fits:
            return FitsNoPattern(
                f"{problem}; if all the files are of the one series, pass pattern='{{class}}' or ties="
            )
        return FitsNoPattern(f"{problem}; if its images are cached, say which they are with pattern= or ties=")
