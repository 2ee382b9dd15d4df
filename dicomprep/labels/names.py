"""What the path of an annotation says about whose it is.

A path names images by their Patient ID, the UID of their study or series, their folders, or the stem of a file that
holds a volume. It can also name somebody who isn't cached, and must then pass for nobody else's.
"""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Set
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from dicomprep.cache.identity import patients
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError
from dicomprep.labels.keys import without_suffix

_MASK = r"(?:masks?|segs?|segmentations?|labels?|labelmaps?|labels[Tt][rs]|gt|annotations?|structures|rois?)"
_SAYS_MASK = re.compile(rf"^{_MASK}(?:[ _.-]+|$|(?=\d)|(?-i:(?=[A-Z]+\d)))|(?:[ _.-]+{_MASK})+$", re.IGNORECASE)
_SAYS_IMAGE = re.compile(r"^(?:volume|image|img)[ _.-]?(?=\d)")
#: How a stem ends when it tells the images of one case apart, as in BraTS and nnU-Net.
_SEQUENCE = re.compile(
    r"(?:^|[ _.-])(?:t[12][a-z]{0,2}|flair|dwi|adc|ct|ctres|pet|pt|suv|mri?|image|img|imaging|volume)$"
)
_CHANNEL = re.compile(r"(.+)_000\d")
_DATE = r"(?:19|20)\d\d[-.]?[01]\d[-.]?[0-3]\d(?!\d)"
_TOKEN = re.compile(rf"{_DATE}|[^\W_]+?(?:(?<=\d)(?=[^\W\d_]{{2}})|(?![^\W_]))")
#: Beside an ID, this may make another ID of it: a number that is no date, or a letter that is no side.
_MORE_OF_AN_ID = re.compile(rf"(?!{_DATE})\d+|[^\W\d_LR]")
_UID = re.compile(r"\d+(\.\d+){3,}")
_SHORT = 3  # a shorter word inside a name is most likely there by chance


class PlacementError(DicomprepError):
    """An annotation can't be placed. The message is a clause that says why."""


class Named(NamedTuple):
    """What a path names."""

    rows: Set[int] | None  #: that have all of its known words; None if it has none
    is_specific: bool  #: those rows are of one patient, or in one folder
    outright: tuple[Set[int], ...]  #: the rows of its stem and of its own folder, where those are nothing but a name
    rest: str  #: what its last part says besides, such as "liver"


class _Mention(NamedTuple):
    word: str
    start: int
    end: int
    is_whole: bool  #: its part of the path says nothing else


class _Part(NamedTuple):
    """One part of a path."""

    known: list[_Mention]  #: the longest words that name rows
    others: list[_Mention]  #: the runs of words beside those, and those that make a longer ID of one


class Names:
    """The words by which a path can name some rows of a cache."""

    def __init__(self, cache: Cache, rows: Iterable[int]) -> None:
        self.owners: dict[int, Hashable] = {}  #: of each row: its patient, or else its study or its case
        self._folders: dict[int, tuple[int, str]] = {}
        self._stems: dict[int, str] = {}
        self._rows: dict[str, set[int]] = defaultdict(set)
        self._rows_under: dict[str, set[int]] = defaultdict(set)  # by the folders above a source
        self._ids: set[str] = set()
        self._levels: set[PurePath] = set()
        self._read: dict[tuple[PurePath, int], Named] = {}
        people = patients(cache)
        roots = [PurePath(root).parts[-2:] for root in cache.sources]
        columns = ("row", "source", "path", "frame", "patient_id", "study_uid", "series_uid")
        records = cache.columns(*columns).take(np.fromiter(rows, np.int64)).to_pylist()
        volumes = {(record["source"], record["path"]) for record in records if record["frame"]}
        folders: set[str] = set()
        for record in records:
            row = record["row"]
            folder, name = posixpath.split(record["path"])
            stem = self._stems[row] = _plain(without_suffix(name))
            case = _case(stem, folder)
            self._folders[row] = record["source"], folder
            self.owners[row] = people[row] or record["study_uid"] or (record["source"], folder, case)
            is_volume = (record["source"], record["path"]) in volumes
            ids = {_plain(record["patient_id"] or ""), case if is_volume else ""}
            own_folders = {_plain(without_suffix(part)) for part in folder.split("/")}
            self._ids |= ids
            folders |= own_folders
            for word in {*ids, *own_folders, record["study_uid"], record["series_uid"], stem * is_volume} - {"", None}:
                self._rows[word].add(row)
            for word in roots[record["source"]]:
                self._rows_under[_plain(word)].add(row)
        self._id_patterns = _patterns(self._ids)
        self._id_starts = set(map(_start, self._ids)) - {None}
        self._above_sources = {_plain(part) for root in cache.sources for part in PurePath(root).parts}
        self._folder_patterns = _patterns(folders)
        self._root_patterns = _patterns(self._rows_under) - {"#"}

    def expect(self, files: Iterable[PurePath]) -> None:
        """Take note of the annotations that come together. Beside one that is named after a patient, all are."""
        for place in {place for file in files for place in (file.with_name(without_suffix(file.name)), *file.parents)}:
            if any(own.is_whole or own.word in self._ids for own in self._part(place.name).known):
                self._levels.add(place.parent)

    def of_file(self, path: PurePath, depth: int) -> Named:
        """What the last `depth` parts of a file's path name. Raises for a stranger or a contradiction."""
        return self._of(path.with_name(without_suffix(path.name) or path.name), depth, is_file=True)

    def patient_of(self, path: PurePath, depth: int) -> Set[int] | None:
        """The rows of the Patient ID in a path, for a file that has better evidence. Raises for a stranger's ID."""
        for name in (without_suffix(path.name), *path.parent.parts[::-1])[:depth]:
            known, others = self._part(name)
            for own in (own for own in known + others if self._is_like_an_id(own) and not own.word.isdecimal()):
                if own not in known:
                    raise _stranger(own)
                return self._rows[own.word]
        return None

    def of_folder(self, path: PurePath, depth: int) -> Named:
        """Likewise for the folder of a file that has its image's name."""
        depth = max(depth, 1)
        if (path, depth) not in self._read:
            self._read[path, depth] = self._of(path, depth, is_file=False)
        return self._read[path, depth]

    def allows(self, path: PurePath, rows: Iterable[int]) -> bool:
        """Whether the folders of a path in a table leave it free to name one of the rows that have its stem."""
        try:
            named = self.of_folder(path.parent, len(path.parts))
        except PlacementError:
            return False
        own = [row for row in rows if row in self.owners and (named.rows is None or row in named.rows)]
        return len(own) > 1 or any(named.is_specific or not self.is_common(row) for row in own)

    def is_common(self, row: int) -> bool:
        """Whether a row's file has a name of the kind that every series has, such as 4.dcm."""
        return self._folders[row] in self._common_folders

    @cached_property
    def _common_folders(self) -> set[tuple[int, str]]:
        files = {(self._folders[row], stem) for row, stem in self._stems.items()}
        counts = Counter(stem for _, stem in files)
        return {folder for folder, stem in files if counts[stem] > 1}

    def other_words(self, name: str) -> str:
        """What a part of a path says besides whose it is and that it is a mask, such as "liver"."""
        known = self._part(name).known
        return _without(name, [own for own in known if own.is_whole or len(own.word) >= _SHORT or own.start == 0])

    def _of(self, path: PurePath, depth: int, is_file: bool) -> Named:
        places = [place for place in [path, *path.parents][::-1] if place.name]
        near = places[-depth:]
        parts = [*map(self._far_part, places[:-depth]), *(self._part(place.name) for place in near)]
        parts = _without_chance_words(parts, path)
        rows = self._narrowed([own for part in parts for own in part.known])
        is_specific = rows is not None and self._is_specific(rows)
        ids = [(number, own) for number, part in enumerate(parts) for own in part.known if own.word in self._ids]
        for number, (place, part) in enumerate(zip(places, parts, strict=True)):
            is_above_id = bool(ids) and number < ids[0][0]
            for other in part.others:
                self._check_id(other, place == path, [own for _, own in ids])
                if not is_above_id and self._is_another_folder(other, is_specific):
                    raise _stranger(other)
            is_free = is_above_id or (is_file and place == path and is_specific) or not without_mask_words(place.name)
            if place in near and place.parent in self._levels and not part.known and not is_free:
                raise PlacementError(
                    f"its neighbours are named after their images, and {place.name!r} is not in the cache"
                )
        if rows is None:
            words = [_plain(place.name) for place in near]
            rows = min((self._rows_under[word] for word in words if word in self._rows_under), key=len, default=None)
            is_specific = rows is not None and self._is_specific(rows)
        outright = tuple(self._rows[own.word] for part in parts[-2:] for own in part.known if own.is_whole)
        return Named(rows, is_specific, outright, _without(path.name, parts[-1].known) if parts else "")

    def _far_part(self, place: PurePath) -> _Part:
        """Far up a path only an outright ID says anything, and not if the cache's sources lie under it too."""
        if place.name.isdecimal() or _plain(place.name) in self._above_sources:
            return _Part([], [])
        return _Part(
            *([own for own in side if own.is_whole and self._is_like_an_id(own)] for side in self._part(place.name))
        )

    def _narrowed(self, mentions: list[_Mention]) -> Set[int] | None:
        """The rows that have all the words. One that stands inside a name and is common to patients may be ignored."""
        rows: Set[int] | None = None
        first = ""
        for own in sorted(mentions, key=lambda own: (own.word not in self._ids, len(self._rows[own.word]))):
            if common := self._rows[own.word] if rows is None else rows & self._rows[own.word]:
                rows = common
                first = first or own.word
            elif own.is_whole or own.word in self._ids:
                raise PlacementError(f"its path names both {first!r} and {own.word!r}, which no image has together")
        return rows

    def _is_specific(self, rows: Set[int]) -> bool:
        some = next(iter(rows))
        return any(all(of[row] == of[some] for row in rows) for of in (self.owners, self._folders))

    def _is_like_an_id(self, other: _Mention) -> bool:
        return (
            _pattern(other.word) in self._id_patterns
            or _start(other.word) in self._id_starts
            or other.word in self._ids
        )

    def _check_id(self, other: _Mention, is_last: bool, ids: list[_Mention]) -> None:
        """Raise if an unknown word is of the kind of this cache's IDs. `ids` are those that its path names."""
        if other.word.isdecimal() and (ids or not (other.is_whole or is_last or len(other.word) >= _SHORT)):
            return  # a bare number may be anything
        outright = [own.word for own in ids if own.is_whole]
        is_longer_id = _pattern(other.word) in self._id_patterns - _patterns(outright)
        if any(_begins(other.word, word) for word in outright) and not is_longer_id:
            return  # such as P1/P1_2.nii
        if self._is_like_an_id(other):
            raise _stranger(other)

    def _is_another_folder(self, other: _Mention, is_named: bool) -> bool:
        """Whether an unknown word has the pattern of this cache's folders, or is a UID."""
        pattern = _pattern(other.word)
        if not other.is_whole:
            return not is_named and not other.word.isdecimal() and pattern in self._folder_patterns
        like_a_source = not is_named and pattern in self._root_patterns
        return like_a_source or pattern in self._folder_patterns or bool(_UID.fullmatch(other.word))

    def _part(self, name: str) -> _Part:
        whole = _plain(without_mask_words(name))
        known: list[_Mention] = []
        others = []
        outright = [
            (match.start(), match.end(), False) for match in re.finditer(re.escape(without_mask_words(name)), name)
        ]
        for start, end, goes_on in [(0, len(name), False), *outright[-1:] * bool(whole), *_spans(name)]:
            if not any(start < own.end and own.start < end for own in known):
                word = _plain(name[start:end])
                own = _Mention(word, start, end, word in (whole, _plain(name)))
                if word in self._rows and not goes_on and without_mask_words(word):
                    known.append(own)
                elif word not in self._rows_under:
                    others.append(own)
        apart = [other for other in others if not any(other.start < m.end and m.start < other.end for m in known)]
        longer = [
            other
            for other in others
            if _pattern(other.word) in self._id_patterns and any(_begins(other.word, own.word) for own in known)
        ]
        return _Part(known, apart + longer)


def _stranger(other: _Mention) -> PlacementError:
    return PlacementError(f"it may be of an ID that is not in the cache, going by the {other.word!r} in its path")


def _without_chance_words(parts: list[_Part], path: PurePath) -> list[_Part]:
    """Take for unknown the short words that may stand in a name by chance, as the 2 of lesion_2 does."""
    has_whole = any(own.is_whole for part in parts for own in part.known)
    has_one_number = len(re.findall(r"\d+", " ".join(path.parts[-2:]))) == 1
    sure = []
    for part in parts:
        is_telling = part is parts[-1] and not has_whole
        known = [
            own
            for own in part.known
            if own.is_whole or len(own.word) >= _SHORT or (is_telling and (has_one_number or not own.word.isdecimal()))
        ]
        sure.append(_Part(known, part.others + [own for own in part.known if own not in known and is_telling]))
    return sure


def says_mask(path: PurePath) -> bool:
    """Whether a file's name or its folder's calls it a mask."""
    stem = without_suffix(path.name)
    return without_mask_words(stem) != stem or (bool(path.parent.name) and not without_mask_words(path.parent.name))


def without_mask_words(name: str) -> str:
    """A name without a start or an end such as "mask" or "_seg"."""
    return _SAYS_MASK.sub("", name)


def _plain(word: str) -> str:
    return unicodedata.normalize("NFC", word).casefold()


def _spans(name: str) -> Iterator[tuple[int, int, bool]]:
    """Each run of words in a name, the longest first, and whether what stands beside it may belong to it."""
    tokens = list(_TOKEN.finditer(name))
    for length in range(len(tokens), 0, -1):
        for first in range(len(tokens) - length + 1):
            beside = tokens[max(first - 1, 0) : first] + tokens[first + length : first + length + 1]
            goes_on = any(_MORE_OF_AN_ID.fullmatch(token[0]) for token in beside)
            yield tokens[first].start(), tokens[first + length - 1].end(), goes_on


def _without(name: str, mentions: list[_Mention]) -> str:
    for own in sorted(mentions, key=lambda own: -own.start):
        name = name[: own.start] + name[own.end :].lstrip(" _.-")
    return without_mask_words(name.strip(" _.-"))


def _pattern(word: str) -> str:
    """A word with # for each number: "pat007" and "pat12" are both "pat#"."""
    return re.sub(r"(?<![^\W_])[0-9a-f]{4,}(?![^\W_])|\d+", "#", word)


def _start(word: str) -> str | None:
    """The letters that an ID with a number begins with: "tcga" of "tcga-du-5849", and "pat" of "pat_002"."""
    match = re.match(r"([^\W\d_]+)(?:[ _.-]?\d|[_-][^\W\d_]{1,2}[_-]\d)", word)
    return match[1] if match and not re.fullmatch("[a-f]+", match[1]) else None


def _begins(word: str, start: str) -> bool:
    """Whether a word is another, or that with more words after it."""
    return word == start or (word.startswith(start) and not word[len(start)].isalnum())


def _patterns(words: Iterable[str]) -> set[str]:
    return {pattern for pattern in map(_pattern, words) if "#" in pattern}


def _case(stem: str, folder: str) -> str:
    """What the stems of one case's images have in common. It is empty where only their folder tells."""
    channel = _CHANNEL.fullmatch(stem)
    if channel and (re.search(r"\d", channel[1]) or re.search(r"imagesT[rs]$", folder)):
        return channel[1]
    return _SEQUENCE.sub("", _SAYS_IMAGE.sub("", stem))
