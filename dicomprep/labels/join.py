"""Joining a table of labels to the rows of a cache."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, one_of
from dicomprep.labels.keys import Key, rows_by_key, spell
from dicomprep.labels.tables import Table, read_table
from dicomprep.labels.targets import KINDS, parse_targets
from dicomprep.text import count, printable

#: What a table's column may be called for `on` to be found without being told, the finest first.
_USUAL_KEYS = {
    "path": ("path", "file path"),
    "stem": ("stem", "file name", "file"),
    "sop_uid": ("sop_uid", "SOPInstanceUID"),
    "series_uid": ("series_uid", "SeriesInstanceUID"),
    "study_uid": ("study_uid", "StudyInstanceUID"),
    "patient_id": ("patient_id",),
}


@dataclass(frozen=True, eq=False, repr=False)
class Labels:
    """`labels[rows]` gives the values of those rows of the cache."""

    rows: np.ndarray  #: the labelled rows, rising
    values: np.ndarray  #: int64 (N,) for classes; else float32 (N, targets), with NaN for gaps
    kind: str  #: "classes", "multilabel" or "numbers"
    names: list[str]  #: of the classes, or else of the targets: one for each output of a model
    unlabelled_rows: np.ndarray  #: rows of the cache that got no label
    unmatched_keys: list[str]  #: keys of the table that name no row
    paths: pa.ChunkedArray  #: of all the cache's rows, by which another cache is told from it

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    def __getitem__(self, rows: Any) -> np.ndarray:
        rows = np.asarray(rows)
        if rows.size and rows.dtype.kind not in "iu":
            raise SettingError(f"Labels are looked up by row numbers, not by {rows.dtype}. All are in `values`.")
        places = np.searchsorted(self.rows, rows).clip(max=len(self) - 1)
        if (lacking := self.rows[places] != rows).any():
            raise DicomprepError(f"Row {rows[lacking].flat[0]} has no label. Keep to `labels.rows`.")
        return self.values[places]

    def check_cache(self, cache: Cache) -> None:
        """Raise unless the rows of a cache are those that the labels were joined to."""
        if not cache.columns("path")[0][: len(self.paths)].equals(self.paths):
            raise SettingError(f"These labels were joined to other rows than those of {cache.path}. Join them to it.")

    def __repr__(self) -> str:
        examples = f", such as {self.unmatched_keys[0]!r}" if self.unmatched_keys else ""
        return (
            f"Labels({self.kind} {self.names[:20]} on {count(len(self), 'row')}; "
            f"{count(len(self.unlabelled_rows), 'row')} without a label; "
            f"{count(len(self.unmatched_keys), 'key')} without a row{examples})"
        )


def join_labels(
    cache: Cache | PathLike,
    table: Any,
    target: str | Sequence[str],
    *,
    on: str | Sequence[str] | None = None,
    key: str | Sequence[str] | None = None,
    kind: str = "auto",
    names: Sequence[str] | None = None,
) -> Labels:
    """Label each row whose `on` equals a `key` of the table. It warns of whatever finds no partner.

    >>> dp.join_labels(cache, "labels.csv", "diagnosis", on="patient_id", key="Subject")

    Args:
        table: A CSV, TSV or Parquet file, a data frame, or a dict of columns.
        target: The table's column of labels, or several.
        on: "path", "stem" or any index column; or several, such as ("path", "frame"). By default it follows
            from the table's column names.
        key: The table's columns that hold those values; by default the ones of the same name.
        kind: "classes", "multilabel" or "numbers". "auto" takes one target as classes unless it has
            fractions, and several as multilabel if they hold only 0 and 1.
        names: The classes in their order; by default those in the table, sorted. Give the training labels'
            names when joining a second table, which may lack a class.
    """
    cache = as_cache(cache)
    targets = _names(target)
    if not targets:
        raise SettingError("target must name at least one column of the table.")
    usual = [name for names in _USUAL_KEYS.values() for name in names]
    content = read_table(table, [*targets, *(_names(key) or [*_names(on), *usual])])
    on, key = _key_columns(content, _names(on), _names(key))
    kind = one_of("kind", kind, ("auto", *KINDS)) if names is None else "classes"
    kind, values, classes = parse_targets(content, targets, kind, names)
    keys = list(
        zip(
            *([spell(o, cell) for cell in content.column(k)] for o, k in zip(on, key, strict=True)),
            strict=True,
        )
    )
    known = rows_by_key(cache, on)
    chosen = _match(cache, content, keys, values, known, by_file=not {"path", "stem"}.isdisjoint(on))
    unmatched = list(dict.fromkeys(", ".join(k) for k in keys if k not in known))
    rows = np.flatnonzero(chosen >= 0)
    if not rows.size:
        raise DicomprepError(
            f"No label of {content.origin} matches a row. Its {', '.join(key)} looks like "
            f"{', '.join(keys[0] if keys else ())!r}, and the cache's {', '.join(on)} like "
            f"{', '.join(min(known, key=lambda k: len(k[0]), default=()))!r}. Check on= and key=."
        )
    values = values[chosen[rows]].astype(np.int64 if kind == "classes" else np.float32)
    values = values[:, 0] if kind == "classes" else values
    labels = Labels(
        rows, values, kind, classes or targets, np.setdiff1d(cache.rows, rows), unmatched, cache.index["path"]
    )
    if unmatched or labels.unlabelled_rows.size:
        warnings.warn(f"Not everything matched: {labels}", stacklevel=2)
    return labels


def _names(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def _key_columns(table: Table, on: list[str], key: list[str]) -> tuple[list[str], list[str]]:
    if not on:
        named = table._replace(names=key) if key else table
        on = [column for column, names in _USUAL_KEYS.items() if any(map(named.has, names))][:1]
        if not on:
            raise SettingError(
                printable(f"Can't tell how the columns {', '.join(named.names)} of {table.origin} name a row. ")
                + "Pass on= (such as 'path', 'stem' or 'patient_id') and key= (the table's column)."
            )
    key = key or [next(filter(table.has, _USUAL_KEYS.get(name, ())), name) for name in on]
    if len(key) != len(on):
        raise SettingError(f"on names {len(on)} columns and key {len(key)}; they must pair up.")
    return on, key


def _match(
    cache: Cache,
    table: Table,
    keys: list[Key],
    values: np.ndarray,
    known: dict[Key, list[int]],
    by_file: bool,
) -> np.ndarray:
    """For each row of the cache, the record that labels it, or -1."""
    chosen = np.full(len(cache), -1)
    frames = cache.index["frame"].to_pylist()
    spelled = [record.tobytes() for record in values]
    for record in np.flatnonzero(~np.isnan(values).all(axis=1)).tolist():
        rows = known.get(keys[record], [])
        if by_file and len({frames[row] for row in rows}) < len(rows):
            paths = " and ".join(map(repr, cache.index["path"].take([rows[0], rows[-1]]).to_pylist()))
            raise DicomprepError(
                f"{table.origin}: {', '.join(keys[record])!r} names different files, such as {paths}. "
                "Join on the whole path, an absolute one if there are several sources, or on sop_uid."
            )
        for row in rows:
            if (other := chosen[row]) >= 0 and spelled[other] != spelled[record]:
                names = " and its copy ".join(dict.fromkeys(repr(", ".join(keys[r])) for r in (other, record)))
                raise DicomprepError(
                    f"{table.origin}, lines {table.records[other][0]} and {table.records[record][0]}: "
                    f"conflicting labels for {names}. Keep one."
                )
            chosen[row] = record
    return chosen
