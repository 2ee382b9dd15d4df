"""What a table can call a row: its path, its file's stem, its folder, or the value of an index column."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from dicomprep.cache.reader import Cache
from dicomprep.checks import suggest
from dicomprep.errors import SettingError

Key = tuple[str, ...]
#: The keys that are made of a row's path.
OF_PATH = ("path", "stem", "folder")
# Only known suffixes, since a file named by its UID has none.
_SUFFIX = re.compile(r"\.(dcm|dicom|dic|ima|img|png|jpe?g|tiff?|nii|nrrd|nhdr|mh[ad])(\.gz)?$", re.IGNORECASE)


def without_suffix(path: str) -> str:
    return _SUFFIX.sub("", path)


def spell(on: str, value: object) -> str:
    """One spelling for a value of the column `on`, from the index or from a table."""
    text = unicodedata.normalize("NFC", "" if value is None else str(value).strip())
    if on in OF_PATH and text:
        text = posixpath.normpath(text.replace("\\", "/"))
    if on == "folder":  # MIMIC-CXR keeps study 50414267 in s50414267
        return re.sub(r"^[a-zA-Z](?=\d+$)", "", posixpath.basename(text))
    return without_suffix(posixpath.basename(text)) if on == "stem" else text


def rows_by_key(cache: Cache, on: Sequence[str]) -> dict[Key, list[int]]:
    """The rows of each key. A dropped copy's path names the rows that were kept; so does an absolute path."""
    valid = [*OF_PATH, *cache.index.column_names]
    for name in on:
        if name not in valid:
            raise SettingError(
                f"on can't be {name!r}. {suggest(name, valid, 0)} Name an index column, 'stem' or 'folder'."
            )
    columns = {name: cache.index[name].to_pylist() for name in {*on, "path", "source"} - {"stem", "folder"}}
    files = list(zip(columns["source"], columns["path"], strict=True))
    aliases = defaultdict(list)
    for copy in cache.skipped.to_pylist() if set(OF_PATH) & set(on) else ():
        if copy["duplicate_of"] is not None:
            aliases[files[copy["duplicate_of"]]].append((copy["source"], copy["path"]))

    def value(name: str, row: int, path: str) -> object:
        if name == "folder":
            return posixpath.dirname(path)
        return path if name in OF_PATH else columns[name][row]

    found = defaultdict(list)
    roots = cache.sources
    absolute = "path" in on or "folder" in on
    modalities = cache.index["modality"].to_pylist()
    names_files = not {"path", "stem", "sop_uid", "series_uid", "row"}.isdisjoint(on)
    for row in cache.rows.tolist():
        if modalities[row] == "SEG" and not names_files:  # what is said of a patient is not said of a mask
            continue
        named = [files[row], *aliases.get(files[row], ())]
        paths = [path for _, path in named] + [posixpath.join(roots[s], path) for s, path in named if absolute]
        for key in {tuple(spell(name, value(name, row, path)) for name in on) for path in paths}:
            if all(key):
                found[key].append(row)
    return found
