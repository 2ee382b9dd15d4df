"""What a label table can call a row: its path, its file's stem, or the value of an index column."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from dicomprep.cache.reader import Cache
from dicomprep.errors import SettingError, suggest

Key = tuple[str, ...]
# Only known suffixes, since a file named by its UID has none.
_SUFFIX = re.compile(r"\.(dcm|dicom|dic|ima|img|png|jpe?g|tiff?|nii|nrrd|nhdr|mh[ad])(\.gz)?$", re.IGNORECASE)


def spell(on: str, value: object) -> str:
    """One spelling for a value of the column `on`, from the index or from a table."""
    text = unicodedata.normalize("NFC", "" if value is None else str(value).strip())
    if on in ("path", "stem") and text:
        text = posixpath.normpath(text.replace("\\", "/"))
    return _SUFFIX.sub("", text.rpartition("/")[2]) if on == "stem" else text


def rows_by_key(cache: Cache, on: Sequence[str]) -> dict[Key, list[int]]:
    """The rows of each key. A dropped copy's path names the rows that were kept; so does an absolute path."""
    valid = ["stem", *cache.index.column_names]
    for name in on:
        if name not in valid:
            raise SettingError(f"on can't be {name!r}. {suggest(name, valid, 0)} Name an index column, or 'stem'.")
    columns = {name: cache.index["path" if name == "stem" else name].to_pylist() for name in {*on, "path", "source"}}
    files = list(zip(columns["source"], columns["path"], strict=True))
    aliases = defaultdict(list)
    by_path = not {"path", "stem"}.isdisjoint(on)
    for copy in cache.skipped.to_pylist() if by_path else ():
        if copy["duplicate_of"] is not None:
            aliases[files[copy["duplicate_of"]]].append((copy["source"], copy["path"]))
    found = defaultdict(list)
    roots = cache.sources
    for row in cache.rows.tolist():
        named = [files[row], *aliases.get(files[row], ())]
        paths = [path for _, path in named] + [posixpath.join(roots[s], path) for s, path in named if "path" in on]
        for key in {tuple(spell(n, path if n in ("path", "stem") else columns[n][row]) for n in on) for path in paths}:
            if all(key):
                found[key].append(row)
    return found
