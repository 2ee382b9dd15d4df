"""`dp.reveal` and `dp.reveal_rows`: mapping a pseudonymised copy back to the true IDs and rows, with its key."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dicomprep.cache.conditions import split_commas
from dicomprep.cache.identity import identity_text
from dicomprep.cache.reader import Cache, CacheTables, up_to_date
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.privacy.keys import Key
from dicomprep.privacy.pseudonyms import pseudonym_table
from dicomprep.privacy.release import NO_ROW, check_key, original_rows
from dicomprep.tables import Table, rows_of
from dicomprep.text import plain_name, printable

#: The columns of a table in which a copy's values are replaced by the true ones, besides `source` and `identity`.
_RENAMED = ("row", "path", "patient_id", "issuer", "study_uid", "series_uid", "sop_uid", "frame_of_reference_uid")


def reveal(cache: Cache | PathLike, key: PathLike, pseudonyms: str | Iterable[str] | None = None) -> pa.Table:
    """Map the pseudonyms of a copy back to the IDs and UIDs of the cache that it was copied from.

    Args:
        cache: The cache that has the true IDs, or its folder.
        key: The key file of the copy.
        pseudonyms: Those to look up; by default the table has all.

    Returns:
        A table with the `column`, the `pseudonym` and the `original`; and for patients, by how many `days` their dates
        went back.

    Examples:
        >>> _ = dp.copy_cache(cache, "copy/", rows=[2], key="secret.key")
        >>> pseudonym = dp.Cache("copy/").index["patient_id"][0].as_py()
        >>> dp.reveal(cache, "secret.key", pseudonym)["original"].to_pylist()
        ['003']
    """
    cache = _original(cache)
    table = pseudonym_table(cache, Key.read(key))
    if pseudonyms is None:
        return table
    wanted = pa.array(split_commas(pseudonyms), pa.string())
    places = pc.index_in(wanted, table["pseudonym"])
    if places.null_count:
        raise SettingError(
            printable(
                f"Nothing in {cache.path} has the pseudonym {wanted.filter(places.is_null())[0]} under this key. "
            )
            + "Name the key of that copy, and the cache that it was made from."
        )
    return table.take(places)


def reveal_rows(cache: Cache | PathLike, key: PathLike, copy: Cache | PathLike) -> NDArray[np.int64]:
    """Map the rows of a pseudonymised copy back to those of the cache that it was copied from.

    Args:
        cache: The cache that has the true IDs, or its folder.
        key: The key file of the copy.
        copy: The copy, or its folder or URL.

    Returns:
        For each row of the copy, the true row; or -1 if either of the two has been erased.

    Examples:
        >>> _ = dp.copy_cache(cache, "copy/", rows=[2, 3, 5], key="secret.key")
        >>> true_rows = dp.reveal_rows(cache, "secret.key", "copy/")
        >>> sorted(true_rows.tolist()), np.array_equal(cache[true_rows], dp.Cache("copy/")[:])
        ([2, 3, 5], True)
    """
    cache = _original(cache)
    copy = copy if isinstance(copy, Cache) else CacheTables(copy)
    secret = Key.read(key)
    if not copy.is_pseudonymised:
        raise SettingError(f"{copy.path} is not pseudonymised. Its rows have their true numbers.")
    check_key(secret, copy.release, copy.path)
    rows = original_rows(cache, secret, copy)
    if (rows == NO_ROW).any():
        raise SettingError(f"{copy.path} is not a copy of {cache.path}. Name the cache that it was copied from.")
    return np.where(copy.is_absent() | cache.is_absent(rows), NO_ROW, rows)


def revealed_lines(table: Table, cache: Cache, key: PathLike, copy: Cache) -> Iterator[list[object]]:
    """Rewrite a table about a copy's rows, such as scores, with the true rows, paths, IDs and UIDs.

    Lines about erased rows, and about rows outside the cache's cohort, are left out. Other cells stay as they are.
    """
    if not table.has("row") or not all(table.column("row")):
        raise SettingError(
            f"{table.origin} must be a CSV table with a row of the copy on each line, in a column `row`. For pooled "
            "scores, look their IDs or UIDs up in the table that `reveal` prints without --copy."
        )
    rows = reveal_rows(cache, key, copy)[rows_of(table, copy)]
    is_kept = np.isin(rows, cache.records("row")[0])
    rows = rows[is_kept]
    true = cache.columns(*_RENAMED, "source").take(rows).to_pydict()
    sources = cache.sources
    true["source"] = [sources[number] for number in true["source"]]
    true["identity"] = list(map(identity_text, cache.identities(rows).tolist()))
    by_plain_name = {plain_name(name): values for name, values in true.items()}
    table = table.only(is_kept.tolist())
    columns = [by_plain_name.get(plain_name(name)) or map(_as_number, table.column(name)) for name in table.names]
    return map(list, zip(*columns, strict=True))


def _as_number(cell: str) -> object:
    """Convert a negative number in a cell to a float, since as text it would be escaped like a spreadsheet formula."""
    try:
        return float(cell) if cell.startswith("-") else cell
    except ValueError:
        return cell


def _original(cache: Cache | PathLike) -> Cache:
    cache = up_to_date(cache)
    if cache.is_pseudonymised:
        raise SettingError(f"{cache.path} is pseudonymised itself. Name the cache that it was copied from.")
    return cache
