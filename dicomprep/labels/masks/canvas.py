"""Where the placed files of a join come together, and the report of what became of each.

Their structures become classes, and their masks go on the planes.
"""

import warnings
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError
from dicomprep.glossary import Record
from dicomprep.labels.classes import Classes
from dicomprep.labels.masks.annotation import Structure
from dicomprep.labels.masks.catalogue import Catalogue, source_shape
from dicomprep.labels.masks.store import Masks, Piece
from dicomprep.space import geometry, raster
from dicomprep.space.raster import Mask
from dicomprep.text import count, printable, write_table

#: The values that a mask of one structure is saved with.
ONES = ("1", "255")
MERGES = ("any", "all", "majority")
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


@dataclass(eq=False)
class Placed:
    """What one file put on the source frames of some rows."""

    file: str
    evidence: str
    rows: set[int]
    structures: list[Structure]  #: all that it has, chosen or not
    pieces: dict[tuple[int, Structure], Piece]
    notes: list[str]
    by_value: bool = False  #: a value or a colour that it lacks is empty
    may_lack_values: bool = False  #: another file of its images was left out, and may have had those that it lacks
    is_complete: bool = False  #: any class that it lacks is empty
    word: str = ""  #: what its path says besides whose it is
    file_names: tuple[str, ...] = ()  #: by which `classes=` may call all of its values
    cut: set[int] = field(default_factory=set)  #: the rows whose planes lack a part of its masks
    lacks: list[str] = field(default_factory=list)  #: the classes for want of which rows of it were left out

    def rename(self, structure: Structure) -> None:
        """Give its only structure, drawn or empty, another name."""
        self.structures = [structure]
        self.pieces = {(row, structure): piece for (row, _), piece in self.pieces.items()}


class Canvas:
    """The files of one join.

    Args:
        absent: Whether a structure that a file doesn't have is empty. Otherwise its rows are left out.
        merge: One of `MERGES`, for files that draw one structure on one row. Without it they must agree.
    """

    def __init__(self, catalogue: Catalogue, classes: Classes, absent: bool, merge: str | None) -> None:
        self._catalogue = catalogue
        self._classes = classes
        self._absent = absent
        self._merge = merge
        self.files: list[Placed] = []

    def on_planes(self, origin: object) -> Masks:
        """The masks of the rows for which every class is known. Each file's `rows` become those that were kept."""
        self._unite_ones()
        if not self._classes.is_chosen:
            if not self._merge:
                self._name_after_files()
            self._check_titles()
        members = {file: self._members(file) for file in self.files}
        names = self._classes.names(origin, may_lack=self._may_lack)
        known = {file: self._known(file, names, members[file]) for file in self.files}
        by_row = defaultdict(list)
        for file in self.files:
            for row in file.rows:
                by_row[row].append(file)
        kept = []
        pieces = {}
        for row, files in by_row.items():
            if lacking := [name for name in names if not any(name in known[file] for file in files)]:
                for file in files:
                    file.rows.remove(row)
                    file.lacks = lacking
                continue
            kept.append(row)
            record = self._catalogue.records[row]
            for kind, name in enumerate(names):
                if piece := self._on_plane(record, name, [(file, members[file].get(name, {})) for file in files]):
                    pieces[row, kind] = piece
        return Masks.of_pieces(self._catalogue.cache, names, kept, pieces)

    def _name_after_files(self) -> None:
        """Where files such as liver.nii.gz and spleen.nii.gz give an image a structure each, they name the classes."""
        files = [file for file in self.files if file.by_value and file.word]
        spellings: dict[str, str] = {}
        values: dict[str, set[str]] = defaultdict(set)
        words = defaultdict(set)
        for file in files:
            file.word = spellings.setdefault(file.word.casefold(), file.word)
            values[file.word].update(structure.name for structure in file.structures)
            for row in file.rows:
                words[row].add(file.word)
        if any(len(own) > 1 for own in words.values()):
            for file in (file for file in files if len(values[file.word]) <= 1):
                file.rename(Structure(file.word))
                file.by_value = False

    def _unite_ones(self) -> None:
        """Masks of 0 and 1 and masks of 0 and 255 are of one class, where no file has any other value."""
        files = [file for file in self.files if file.by_value and file.structures]
        values = {structure.name for file in files for structure in file.structures}
        wanted = [name for name in ONES if self._classes.wants(name)]
        is_open = len(wanted) == 1 if self._classes.is_chosen else len(values) > 1
        if is_open and values <= set(ONES) and all(len(file.structures) == 1 for file in files):
            for file in files:
                file.rename(Structure(wanted[-1]))

    def _check_titles(self) -> None:
        """3D Slicer numbers segments as they are made, and a palette that is fitted to a picture likewise."""
        titles: dict[str, tuple[tuple[str, ...], str]] = {}
        for file in (file for file in self.files if file.by_value):
            for name, aliases, _ in (structure for structure in file.structures if structure.aliases):
                other, where = titles.setdefault(name, (aliases, file.file))
                if other != aliases:
                    raise DicomprepError(
                        printable(f"The value {name} is {other[0]!r} in {where}, but {aliases[0]!r} in {file.file}. ")
                        + "Choose the structures by name or colour, with classes=."
                    )

    def _members(self, file: Placed) -> dict[str, dict[str, list[Structure]]]:
        """For each class, a file's structures by the name under which they belong to it."""
        members: dict[str, dict[str, list[Structure]]] = {}
        for structure in file.structures:
            for name, member in self._classes.members(structure.name, *structure.aliases, *file.file_names):
                members.setdefault(name, {}).setdefault(member, []).append(structure)
        if self._classes.is_chosen and not file.structures and file.file_names:
            for name, member in self._classes.members(*file.file_names):  # an empty liver.nii.gz
                members.setdefault(name, {}).setdefault(member, [])
        return members

    def _may_lack(self, name: str) -> bool:
        """A label map may lack some values, but not all that were asked for."""
        is_value = self._classes.has_a_value(name) and any(file.by_value for file in self.files)
        is_misnamed = any(file.structures for file in self.files) and not any(file.pieces for file in self.files)
        return self._absent or (is_value and not is_misnamed)

    def _known(self, file: Placed, names: list[str], members: dict[str, dict[str, list[Structure]]]) -> set[str]:
        """The classes of which a file says where they are, or that they are nowhere."""
        if self._absent or file.is_complete:
            return set(names)
        knows_all = file.by_value and not file.may_lack_values
        return {name for name in names if name in members or (knows_all and self._classes.has_a_value(name))}

    def _on_plane(
        self, record: Record, name: str, files: list[tuple[Placed, dict[str, list[Structure]]]]
    ) -> Piece | None:
        """One class on one row. Different structures unite, and one structure of several files is merged."""
        row = record["row"]
        drawn = [file for file, own in files if any((row, s) in file.pieces for part in own.values() for s in part)]
        if not drawn:
            return None
        mask = np.zeros(source_shape(record), bool)
        for member in {member for _, own in files for member in own}:
            votes = self._merge and self._classes.is_value(member)
            raters = [(file, own.get(member, [])) for file, own in files if member in own or (votes and file.by_value)]
            mask |= self._merged(record, name, raters)
        own_geometry = geometry.geometry_of(record)
        if raster.is_cut(mask, own_geometry):
            for file in drawn:
                file.cut.add(row)
        return Piece.of(raster.to_plane(mask, own_geometry, self._catalogue.cache.recipe.shape))

    def _merged(self, record: Record, name: str, raters: list[tuple[Placed, list[Structure]]]) -> Mask:
        masks = np.zeros((len(raters), *source_shape(record)), bool)
        for mask, (file, structures) in zip(masks, raters, strict=True):
            for piece in filter(None, (file.pieces.get((record["row"], structure)) for structure in structures)):
                piece.paint(mask)
        if len(masks) == 1:
            return masks[0]
        if self._merge is None and (differs := (masks != masks[0]).any(axis=(1, 2))).any():
            files = raters[0][0].file, raters[differs.argmax()][0].file
            raise DicomprepError(
                printable("{} and {} both draw ".format(*files) + f"{name!r}, and differ on {record['path']}. ")
                + "Keep one, or say how raters are merged, with merge='any', 'all' or 'majority'."
            )
        least = {"all": len(masks), "majority": len(masks) // 2 + 1}.get(self._merge or "", 1)
        return masks.sum(axis=0) >= least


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
