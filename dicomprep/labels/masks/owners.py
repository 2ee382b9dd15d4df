"""Deciding whose an annotation is, for every format.

The evidence counts in this order: the user's word, the images and series that a file refers to, its frame of reference,
its name, and an exact grid. Where one contradicts another, the file is refused. Overlap is no evidence.
"""

import re
from collections.abc import Iterable, Set
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from dicomprep.labels.keys import rows_by_key, spell
from dicomprep.labels.masks.annotation import Claims, Grid
from dicomprep.labels.masks.catalogue import Catalogue, StackPhase
from dicomprep.labels.names import Named, Names, PlacementError, without_mask_words
from dicomprep.sources.base import SourceFile

TIE = "if you know its images, say so with ties="
_NUMBERED = re.compile(r"[ _.-]mask[ _.-]?\d+$", re.IGNORECASE)
_FRAME = re.compile(r"(.*)\.frame(\d+)")


class OfOtherRows(PlacementError):
    """A file is of images that `rows=` leaves out, which in a folder is no fault."""


class Origin(NamedTuple):
    """How an annotation was given."""

    path: Path
    depth: int  #: how many parts of the path may say whose it is
    tied: Set[int] | None = None  #: the rows that the user tied it to
    is_named: bool = False  #: by the user, and not found in a folder
    is_alone: bool = False  #: it is the only file of its join
    remote: SourceFile | None = None  #: where it lies on a PACS, for which `path` only stands


class Owner(NamedTuple):
    """The images that an annotation belongs to."""

    rows: Set[int]
    evidence: str  #: "ties", "rows", "images", "series", "frame of reference", "name" or "grid"


class Resolver:
    """Finds owners among all rows of a cache, even if only some are `wanted`, or a file could pass for another's."""

    def __init__(self, catalogue: Catalogue, wanted: Iterable[int], files: Iterable[Path]) -> None:
        self._catalogue = catalogue
        self._records = catalogue.records
        self._wanted = self._records.keys() & set(wanted)
        self.names = Names(catalogue.cache, catalogue.records)
        self.names.expect(files)
        is_part = len(self._wanted) < len(self._records)
        #: Whether `rows=` chose one patient, and so settles what the evidence leaves open.
        self._is_chosen = is_part and len(self._patients(self._wanted)) == 1

    def find(self, claims: Claims, origin: Origin) -> Owner:
        """Raises `PlacementError`."""
        if origin.tied is not None:
            owner = self._by_word(claims, origin, origin.tied)
        elif claims.is_dicom:
            owner = self._by_uids(claims, origin)
        elif claims.grid:
            owner = self._by_name_and_grid(claims.grid, origin)
        else:
            owner = self._by_image_name(origin)
        if self._wanted.isdisjoint(owner.rows):
            raise OfOtherRows(f"it is of {self._path(owner.rows)}, which is not among rows=")
        return owner

    def _patients(self, rows: Iterable[int]) -> set[object]:
        return {self.names.owners[row] for row in rows}

    def _path(self, rows: Iterable[int]) -> str:
        return self._records[min(rows)]["path"]

    def _several(self, kind: str, one: Iterable[int], other: Iterable[int]) -> PlacementError:
        return PlacementError(
            f"it fits several {kind}, such as those of {self._path(one)} and {self._path(other)}; name it or its "
            "folder after its Patient ID or its series' folder, or tie it to one with ties="
        )

    def _by_word(self, claims: Claims, origin: Origin, rows: Set[int]) -> Owner:
        """Within what the user chose, a file may still name its phase or its image."""
        if claims.is_dicom:
            referenced = rows & self._referenced(claims)
            series = {self._records[row]["series_uid"] for row in referenced}
            rows = referenced | {row for row in rows if self._records[row]["series_uid"] not in series}
        elif claims.is_flat:
            rows = rows & self._of_stem(origin.path)[0] or rows
            if len({self._records[row]["path"] for row in rows}) > 1:
                raise PlacementError("it is tied to several images, and has the name of none; tie it to one row")
        return Owner(rows, "ties")

    def _referenced(self, claims: Claims) -> set[int]:
        return self._catalogue.referenced(claims.drawn_on) or self._catalogue.referenced(claims.listed)

    def _by_uids(self, claims: Claims, origin: Origin) -> Owner:
        catalogue = self._catalogue
        images = self._of_patient(self._referenced(claims), claims)
        series = self._of_patient(catalogue.with_uid("series_uid", claims.series), claims)
        if images and series and images.isdisjoint(series):
            raise PlacementError(f"it refers to {self._path(images)}, but to the series of {self._path(series)}; {TIE}")
        owner = Owner(images, "images") if images else Owner(series, "series")
        for row in owner.rows if claims.frames_of_reference and not claims.is_flat else ():
            if self._records[row]["frame_of_reference_uid"] not in (None, *claims.frames_of_reference):
                raise PlacementError(
                    f"it has another frame of reference than its images, such as {self._path([row])}; {TIE}"
                )
        own_series = {self._records[row]["series_uid"] for row in owner.rows}
        if not claims.is_flat and self._wanted.isdisjoint(catalogue.with_uid("series_uid", own_series)):
            framed = catalogue.with_uid("frame_of_reference_uid", claims.frames_of_reference)
            rows = {row for row in self._of_patient(framed, claims) if "localizer" not in self._records[row]["flags"]}
            if not owner.rows or (self._patients(rows) == self._patients(owner.rows) and rows & self._wanted):
                owner = Owner(rows & self._wanted if owner.rows else rows, "frame of reference")
        if not owner.rows:
            raise PlacementError(
                f"it matches no series: it names none of the cache, and has another frame of reference; {TIE}"
            )
        return owner._replace(rows=self._of_one_patient(owner, claims, origin))

    def _of_patient(self, rows: set[int], claims: Claims) -> set[int]:
        """Those of some rows that can be of a file's patient. Anonymisers give many patients one UID."""
        stated = {"patient_id": claims.patient_id, "issuer": claims.issuer}.items()
        own = {
            row for row in rows if all(not mine or self._records[row][name] in (mine, None) for name, mine in stated)
        }
        if rows and not own:
            raise PlacementError(f"it has the UIDs of {self._path(rows)}, but another Patient ID or issuer; {TIE}")
        return own

    def _of_one_patient(self, owner: Owner, claims: Claims, origin: Origin) -> Set[int]:
        """The rows that UIDs led to, held against the file's path."""
        rows = owner.rows
        try:
            named = self.names.patient_of(origin.path, origin.depth)
        except PlacementError as problem:
            if claims.patient_id is None and owner.evidence == "frame of reference":
                raise PlacementError(f"{problem}; {TIE}") from None
            named = None
        if named is not None and not (rows := rows & named):
            paths = self._path(owner.rows), self._path(named)
            raise PlacementError("it refers to {}, but is named after the patient of {}; ".format(*paths) + TIE)
        if self._is_chosen and origin.is_alone and len(self._patients(rows)) > 1:
            rows = rows & self._wanted or rows
        first = min(rows)
        others = [row for row in rows if self.names.owners[row] != self.names.owners[first]]
        if others:
            raise self._several("patients", [first], others)
        return rows

    def _by_name_and_grid(self, grid: Grid, origin: Origin) -> Owner:
        """A label map. A name ties it to a grid that is cropped or resampled; without one, the grid must be exact."""
        catalogue = self._catalogue
        named = self._named(origin, of_folder=False)
        stacks = catalogue.stacks if named.rows is None else catalogue.stacks_of(named.rows)
        if not stacks:
            raise PlacementError("it matches no series: the images that it may be of have no place in the patient")
        is_named = named.rows is not None and len(self._patients(stack.rows[0] for stack in stacks)) == 1
        evidence = "name" if is_named else "grid"
        fitting = [stack for stack in stacks if stack.has_grid(grid)]
        if not fitting and is_named:
            outright = [stack for stack in stacks if any(stack.rows[0] in rows for rows in named.outright)]
            fitting = [stack for stack in stacks if stack.shares_voxels(grid)] if outright or not named.rest else []
            # With more words, such as P1/followup.nii, it may be of another scan, unless it has the stack's extent.
            fitting = fitting or [stack for stack in outright if stack.encloses(grid, wholly=bool(named.rest))]
        if not fitting and origin.is_alone and self._is_chosen:
            evidence = "rows"
            fitting = [stack for stack in stacks if stack.rows[0] in self._wanted or is_named]
        if not fitting:
            raise PlacementError(f"it matches no series: it has a grid of its own, or lies outside its images; {TIE}")
        if self._is_chosen or is_named:
            fitting = [stack for stack in fitting if not self._wanted.isdisjoint(stack.rows)] or fitting
        self._check_one_space(fitting, is_named)
        return Owner({row for stack in fitting for row in stack.rows.tolist()}, evidence)

    def _check_one_space(self, stacks: list[StackPhase], is_named: bool) -> None:
        """Raise unless the coordinates of some stacks mean the same. Those of one case's NIfTI files do."""
        first = stacks[0]
        for stack in stacks:
            one_case = is_named and not stack.first["series_uid"] and not first.first["series_uid"]
            if len(self._patients([stack.rows[0], first.rows[0]])) > 1 or not (
                one_case or stack.coordinate_system == first.coordinate_system
            ):
                raise self._several("series", first.rows, stack.rows)

    def _by_image_name(self, origin: Origin) -> Owner:
        """A picture, which has the stem or the UID of its image, in folders that don't say otherwise."""
        rows, is_uid = self._of_stem(origin.path)
        if not rows:
            stem = spell("stem", origin.path.name)
            raise PlacementError(f"it matches no image: none has the name or the SOP Instance UID {stem!r}; {TIE}")
        named = self._named(origin, of_folder=True)
        if named.rows is not None and not (rows := rows & named.rows):
            raise PlacementError(
                f"it matches no image: its folder is that of {self._path(named.rows)}, but not its name"
            )
        if self._is_chosen and (chosen := rows & self._wanted):
            rows = chosen
        first = self._records[min(rows)]
        if others := [r for r in rows if any(self._records[r][name] != first[name] for name in ("source", "path"))]:
            raise self._several("images", rows, others)
        if self.names.is_common(first["row"]) and not (is_uid or named.is_specific or self._is_chosen):
            raise PlacementError(f"several series have files named like it, and its folder names none; {TIE}")
        return Owner(rows, "name")

    def _named(self, origin: Origin, of_folder: bool) -> Named:
        try:
            if of_folder:
                return self.names.of_folder(origin.path.parent, origin.depth - 1)
            return self.names.of_file(origin.path, origin.depth)
        except PlacementError as problem:
            raise PlacementError(f"{problem}; {TIE}") from None

    def _of_stem(self, path: Path) -> tuple[Set[int], bool]:
        """The rows whose file has a picture's stem, or else has that as its UID; and whether it is the latter."""
        whole = spell("stem", path.name)
        stem, frame = match.groups() if (match := _FRAME.fullmatch(whole)) else (whole, None)
        for text in (spell("stem", stem), without_mask_words(stem), _NUMBERED.sub("", stem)):
            uids = self._catalogue.with_uid("sop_uid", [text])
            if rows := self._rows_by_stem.get(text) or uids:
                return rows if frame is None else {r for r in rows if self._records[r]["frame"] == int(frame)}, bool(
                    uids
                )
        return set(), False

    @cached_property
    def _rows_by_stem(self) -> dict[str, set[int]]:
        found = rows_by_key(self._catalogue.cache, ["stem"])
        return {stem: {row for row in rows if row in self._records} for (stem,), rows in found.items()}
