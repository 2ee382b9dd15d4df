"""The report of a join: for each file, where it went and on what evidence, or why it was left out."""

import warnings

import pyarrow as pa

from dicomprep.cache.records import Record
from dicomprep.disk import PathLike
from dicomprep.labels.masks.canvas import Placed
from dicomprep.labels.masks.catalogue import Catalogue
from dicomprep.text import count, printable, write_table

_NOTES_SHOWN = 20
_SCHEMA = pa.schema(
    {
        "file": pa.string(),
        "placed": pa.bool_(),
        "evidence": pa.string(),
        "image": pa.string(),
        "series_uid": pa.string(),
        "rows": pa.list_(pa.int64()),
        "structures": pa.list_(pa.string()),
        "rows_cut": pa.int64(),
        "note": pa.string(),
    }
)


class JoinReport:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._records: list[Record] = []
        self.left_out: list[str] = []  #: a sentence for each file that the user may have wanted
        self.passed_over: list[str] = []  #: and for each other one
        self._notes: list[str] = []

    def refuse(self, file: object, reason: str, is_fault: bool = True) -> None:
        self._records.append(
            {"file": printable(file), "placed": False, "rows": [], "rows_cut": 0, "note": printable(reason)}
        )
        (self.left_out if is_fault else self.passed_over).append(f"{file} is left out: {reason}.")

    def add(self, file: Placed) -> None:
        """Enter a file once its masks are on the planes."""
        names = list(dict.fromkeys(structure.name for structure in file.structures))
        notes = list(file.notes)
        if file.lacks:
            notes.append(
                f"it has nothing for {file.lacks[:20]}, only {names[:40]}; choose or merge names with classes=, or say "
                "that an absent structure is empty, with absent='empty'"
            )
        if file.cut:
            notes.append(f"the recipe's crop or spacing cuts its masks on {count(len(file.cut), 'row')}")
        if not file.rows:
            self.refuse(file.file, "; ".join(notes))
        else:
            self._notes += [f"{file.file}: {note}." for note in notes]
            first = self._catalogue.records[min(file.rows)]
            where = {"image": first["path"], "series_uid": first["series_uid"], "rows": sorted(file.rows)}
            self._records.append({"file": printable(file.file), "placed": True, "rows_cut": len(file.cut), **where})
        self._records[-1] |= {
            "evidence": file.evidence,
            "structures": names,
            "note": printable("; ".join(notes)) or None,
        }

    def table(self) -> pa.Table:
        return pa.Table.from_pylist(sorted(self._records, key=lambda record: record["file"]), _SCHEMA)

    def write(self, path: PathLike) -> None:
        write_table(path, _SCHEMA.names, (record.values() for record in self.table().to_pylist()))

    def warn(self) -> None:
        notes = self.left_out + self._notes
        for note in notes[:_NOTES_SHOWN]:
            warnings.warn(printable(note), stacklevel=3)
        if len(notes) > _NOTES_SHOWN:
            rest = count(len(notes) - _NOTES_SHOWN, "more note")
            left_out = count(len(self.left_out), "file")
            warnings.warn(f"`masks.report` has {rest}. In all, the join left out {left_out}.", stacklevel=3)
