"""Putting what a file of masks draws on the source frames of its images, for every format.

The matcher says which images those are. Here a label map's grid confirms that, and chooses among one patient's stacks.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import itemgetter

import numpy as np

from dicomprep.arrays import Floats
from dicomprep.cache.reader import Cache
from dicomprep.glossary import Record
from dicomprep.labels.masks.mask_file import Choose, Grid, MaskFile, NotItsMask, Section, Structure, Voxels
from dicomprep.labels.masks.storage import Piece
from dicomprep.labels.match import ASK_FOR_TIES, ImageIndex, Match, PlacementError, Uids
from dicomprep.labels.patterns import is_in_nnunet_folder
from dicomprep.readers.sniff import VOLUMES
from dicomprep.space import patient, raster
from dicomprep.space.patient import Placement, source_placement, source_shape
from dicomprep.space.raster import Mask
from dicomprep.space.stack_geometry import StackGeometry

_COLUMNS = (
    *patient.COLUMNS,
    *("series_uid", "frame_of_reference_uid", "patient_id", "trigger_time"),
    *("source", "frame", "source_height", "source_width", "slice_thickness", "modality", "encoding"),
)
_NOT_IMAGES = ("SEG", "RTDOSE")
_LONGEST_CYCLE = 8000  # ms, of a heartbeat or a breath
_ON_GRID = 0.05  # of a voxel
_ON_SLICE = 0.3  # of the gap: how far from its slice a contour may lie
_FRAME_ON_SLICE = 0.05  # likewise for a frame, whose position is copied from its image
_ONE_PLANE = 0.1  # mm
_THICKEST = 10.5  # mm; planes that are further apart have undrawn slices between them
_THICKEST_SEEN_ONCE = 6.5  # mm; likewise for a gap that doesn't repeat
_EDGE = 1e-3  # mm; of two slabs that meet at a slice, the upper one has it


@dataclass(frozen=True, eq=False)
class Placed:
    """What one file, or a table of run lengths, has put on the source frames of some rows."""

    file: str
    match: Match
    rows: Set[int]  #: those that it annotates, whether or not it draws on them
    structures: list[Structure]  #: all that it has, wanted or not
    pieces: Mapping[tuple[int, Structure], Piece]  #: its masks, by row and structure
    notes: list[str]  #: clauses on what was left out
    by_value: bool = False  #: a value or a colour that it lacks is empty
    is_complete: bool = False  #: any class that it lacks is empty


class StackPhase(StackGeometry):
    """A stack at one phase, which can say whether a mask's grid fits it. Each frame of a cine loop is one phase."""

    def __init__(self, records: list[Record], phase: int, in_loop: bool, is_channel: bool = False) -> None:
        super().__init__(records)
        self.first = records[0]
        self.phase = phase
        self.in_loop = in_loop
        self.is_channel = is_channel  #: its file is of the Decathlon, where the volumes of one file are modalities

    @property
    def series(self) -> object:
        """The key of its series: the UID, or else the file."""
        return self.first["series_uid"] or (self.first["source"], self.first["path"])

    @property
    def coordinate_system(self) -> object:
        """The key of its coordinate system: a Frame of Reference UID, or else the series."""
        return self.first["frame_of_reference_uid"] or self.series

    def moves_against(self, other: "StackPhase") -> bool:
        """Whether two stacks are phases of a movement. Those of a dynamic or a diffusion scan show one anatomy."""
        is_later = self.series == other.series and self.phase != other.phase
        if is_later and (self.in_loop or (self.first["encoding"] in VOLUMES and not self.is_channel)):
            return True
        times = self.first["trigger_time"], other.first["trigger_time"]
        if None in times or self.first["modality"] == "PT" or not (is_later or self.series != other.series):
            return False
        return 0 < abs(times[0] - times[1]) < _LONGEST_CYCLE

    @cached_property
    def _source_bounds(self) -> Floats:
        """The lowest and the highest patient coordinates of its slices, with their thickness."""
        height, width = source_shape(self.first)
        corners = [(0, 0), (width, 0), (0, height), (width, height)]
        points = np.concatenate([source_placement(r).to_patient(corners) for r in (self.first, self.records[-1])])
        reach = np.abs(self.normal) * self.half_widths[[0, -1]].max()
        return np.array([points.min(axis=0) - reach, points.max(axis=0) + reach])

    def encloses(self, grid: Grid, wholly: bool) -> bool:
        """Whether a grid lies within the stack, give or take a voxel or two; or if `wholly`, has its very extent."""
        corners = raster.corners(*grid)
        voxel = max(np.abs(grid.affine[:3, :3]).max(), self.thinnest)
        margins = (
            np.array([corners.min(axis=0) - self._source_bounds[0], self._source_bounds[1] - corners.max(axis=0)])
            / voxel
        )
        return bool(np.abs(margins).max() <= 1 if wholly else margins.min() > -2)

    def shares_voxels(self, grid: Grid) -> bool:
        """Whether a grid is the stack's own, or that cropped or padded, in any order of axes."""
        return self._indices_in(grid) is not None

    def has_grid(self, grid: Grid) -> bool:
        """Whether a grid has the very voxels of the stack, and no more but for slices that the stack lacks within."""
        if (indices := self._indices_in(grid)) is None:
            return False
        return not indices.min(axis=(0, 1)).any() and (indices.max(axis=(0, 1)) + 1).tolist() == list(grid.shape[::-1])

    def _indices_in(self, grid: Grid) -> Floats | None:
        """The voxels at three corners of each slice, if pixels and slices are neighbouring voxels of a grid."""
        indices = (self._corners - grid.affine[:3, 3]) @ np.linalg.inv(grid.affine[:3, :3]).T
        whole = indices.round()
        if np.abs(indices - whole).max() > _ON_GRID:
            return None
        sides = np.abs(whole[0, 1:] - whole[0, 0]).sum(axis=1)
        steps = np.abs(np.diff(whole[:, 0], axis=0)).sum(axis=1)
        is_dense = (sides + 1).tolist() == list(source_shape(self.first)[::-1]) and (not steps.size or steps.min() >= 1)
        return whole if is_dense else None

    @cached_property
    def _corners(self) -> Floats:
        height, width = source_shape(self.first)
        centres = [(0.5, 0.5), (width - 0.5, 0.5), (0.5, height - 0.5)]
        return np.array([source_placement(record).to_patient(centres) for record in self.records])


class CachedImages:
    """The rows of a cache that masks may lie on, with their index records and their stacks.

    Args:
        cache: The cache.
        mask_paths: The files of masks, which an ingest of their folder may have taken for images.

    Attributes:
        records: The index record of each row.
        index: Those rows by their names and UIDs.
    """

    def __init__(self, cache: Cache, mask_paths: Container[str]) -> None:
        self.cache = cache
        roots = cache.sources
        records = cache.columns(*_COLUMNS).take(cache.rows).to_pylist()
        self.records = {
            record["row"]: record
            for record in records
            if record["modality"] not in _NOT_IMAGES
            and os.path.join(roots[record["source"]], record["path"]) not in mask_paths
        }
        self.index = ImageIndex(cache, self.records)

    @cached_property
    def stacks(self) -> list[StackPhase]:
        """All stacks that have a place in the patient."""
        found = []
        roots = self.cache.sources
        for stack in self.cache.stacks():
            records = [self.records[row] for row in stack.rows if row in self.records]
            if not records or not all(map(patient.is_placed, records)):
                continue
            if stack.gaps or len(records) == 1:
                path = os.path.join(roots[records[0]["source"]], records[0]["path"])
                found.append(StackPhase(records, stack.time_point, in_loop=False, is_channel=is_in_nnunet_folder(path)))
            else:
                found += [StackPhase([record], phase, in_loop=True) for phase, record in enumerate(records)]
        return found

    @cached_property
    def _stack_numbers(self) -> dict[int, int]:
        return {row: number for number, stack in enumerate(self.stacks) for row in stack.rows.tolist()}

    def stacks_of(self, rows: Iterable[int]) -> list[StackPhase]:
        """The stacks that hold some rows. A row without a place in the patient is in none."""
        numbers = {self._stack_numbers[row] for row in rows if row in self._stack_numbers}
        return [self.stacks[number] for number in sorted(numbers)]


def confirm_by_grid(images: CachedImages, match: Match, grid: Grid, wanted: Set[int], is_vouched_for: bool) -> Match:
    """Narrow the match of a label map down to the stacks that its grid fits. Raises if it fits none, or several scans.

    The stacks that have its very voxels count first, then those that it is cropped or padded from, and then those that
    it lies within. A file with a name of its own, such as `P1/followup.nii`, may be of another scan of the patient, so
    for the last it needs the stack's whole extent.

    Args:
        images: The images of the join.
        match: What the file's path says.
        grid: The file's grid.
        wanted: The rows that `rows=` chose.
        is_vouched_for: The user has named this one file for one series, so that any grid will do.
    """
    stacks = images.stacks_of(match.rows)
    if not stacks:
        raise NotItsMask("it matches no series: the images that it is named after have no place in the patient")
    has_a_name = bool(match.class_name or match.file_name)
    fitting = (
        [stack for stack in stacks if stack.has_grid(grid)]
        or [stack for stack in stacks if stack.shares_voxels(grid)]
        or [stack for stack in stacks if stack.encloses(grid, wholly=has_a_name)]
        or [stack for stack in stacks if is_vouched_for]
    )
    if not fitting:
        raise NotItsMask(f"it matches no series: it has a grid of its own, or lies outside its images; {ASK_FOR_TIES}")
    first, *others = [stack for stack in fitting if not wanted.isdisjoint(stack.rows)] or fitting
    for other in others:
        are_of_one_case = not first.first["series_uid"] and not other.first["series_uid"]  # NIfTI has no UIDs
        if not are_of_one_case and other.coordinate_system != first.coordinate_system:
            raise PlacementError(
                f"it fits several series, such as those of {first.first['path']} and {other.first['path']}; "
                "name the series in its path and in pattern=, or say which with ties="
            )
    return match._replace(rows={row for stack in (first, *others) for row in stack.rows.tolist()})


class Placer:
    """Draws the structures of one file on the source frames of its images.

    Attributes:
        rows: Those that it annotates, whether or not it draws on them.
        pieces: Its masks by row and structure, at the size of their sources.
    """

    def __init__(self, images: CachedImages, file: MaskFile, match: Match) -> None:
        self._images = images
        self._file = file
        self._uids = file.uids or Uids()
        self._match = match
        self.rows: set[int] = set()
        self.pieces: dict[tuple[int, Structure], Piece] = {}
        self._inside: Counter[Structure] = Counter()
        self._outside: Counter[Structure] = Counter()

    def place(self, choose: Choose) -> None:
        """Draw the chosen structures. Raises `PlacementError`."""
        stacks = [] if self._file.is_flat else self._images.stacks_of(self._match.rows)
        phases = sorted({stack.phase for stack in stacks})
        sections = []
        has_phases = False
        for stack in stacks:
            self._check_place(stack)
            self.rows.update(stack.rows.tolist())
        for drawing in self._file.drawings(choose, len(phases)):
            if isinstance(drawing, Section):
                sections.append(drawing)
                continue
            has_phases = drawing.phase is not None
            of_phase = [stack for stack in stacks if drawing.phase is None or stack.phase == phases[drawing.phase]]
            self._count(drawing.structure, [self._draw_volume(stack, drawing) for stack in of_phase])
        if not stacks:
            for rows in self._rows_of_each_image():
                self._draw_flat(sections, rows)
        elif not has_phases and (sections or self._inside or self._outside):
            self._draw_sections(stacks, sections)
        self._add_listed()
        if self._outside and not self._inside:
            raise NotItsMask("it lies outside its images")
        self._file.notes += [f"part of {structure.name!r} lies outside its images" for structure in self._outside]

    def _check_place(self, stack: StackPhase) -> None:
        """Raise for a label map that has a stack's shape, but was saved without its affine."""
        grid = self._file.grid
        if grid is None or np.any(grid.affine[:3, 3]) or stack.has_grid(grid):
            return
        if sorted(grid.shape) == sorted((len(stack.rows), *source_shape(stack.first))):
            raise PlacementError("it has the shape of its images, but not their place; save it with their affine")

    def _add_listed(self) -> None:
        """Annotate the single images that a SEG lists but has no frame for, since it may leave empty frames out."""
        if not self._file.annotates_listed:
            return
        images = self._images
        series_of = itemgetter("patient_id", "series_uid")
        matched = {series_of(images.records[row]) for row in self._match.rows}
        for row in images.index.referenced(self._uids.listed):
            is_single = self._file.is_flat or all(len(stack.rows) == 1 for stack in images.stacks_of([row]))
            if is_single and series_of(images.records[row]) in matched:
                self.rows.add(row)

    def _count(self, structure: Structure, found: list[list[bool]]) -> None:
        """Count the layers of a drawing that lie within some stack, and those that lie in none."""
        for part in zip(*found, strict=True):
            (self._inside if any(part) else self._outside)[structure] += 1

    def _draw(self, record: Record, structure: Structure, mask: Mask) -> None:
        if earlier := self.pieces.get((record["row"], structure)):
            earlier.paint(mask)
        if piece := Piece.of(mask):
            self.pieces[record["row"], structure] = piece

    def _has(self, record: Record, structure: Structure) -> bool:
        return (record["row"], structure) in self.pieces

    def _rows_of_each_image(self) -> list[list[int]]:
        """The matched rows; for a picture, those of each file apart, since it may lie on several channels."""
        of_files = defaultdict(list)
        for row in sorted(self._match.rows):
            of_files[None if self._file.uids is not None else self._images.index.file_of(row)].append(row)
        return list(of_files.values())

    def _draw_flat(self, sections: list[Section], rows: list[int]) -> None:
        """Draw pixel for pixel, where the file or its images have no place in the patient, as pictures haven't."""
        pages = self._file.pages
        self.rows.update(rows)
        if self._file.uids is None and pages != len(rows):
            path = self._images.records[rows[0]]["path"]
            raise PlacementError(f"{path} has {len(rows)} frames; name each mask like a.frame0.png")
        for section in sections:
            targets = rows if section.page is None else [rows[section.page]]
            if section.references and self._match.evidence != "series":
                referenced = self._images.index.referenced(section.references) & self._match.rows
                targets = sorted(referenced) if referenced or self._match.evidence != "ties" else targets
            if section.contour is not None:
                raise PlacementError("it has contours, and its images have no place in the patient")
            if len(targets) > 1 or self._match.evidence in ("series", "frame of reference"):
                raise PlacementError(
                    f"it has no positions to go by, and doesn't say which image each frame is of; {ASK_FOR_TIES}"
                )
            for record in map(self._images.records.__getitem__, targets):
                if section.shape != source_shape(record):
                    sizes = ("{} x {}".format(*shape) for shape in (section.shape, source_shape(record)))
                    raise PlacementError(
                        f"it has the wrong size: {next(sizes)}, where {record['path']} has {next(sizes)}"
                    )
                if section.pixels:
                    self._draw(record, section.structure, section.pixels.unpacked(source_shape(record)))

    def _draw_sections(self, stacks: list[StackPhase], sections: list[Section]) -> None:
        """Draw contours or frames: each on the stack of the image that it refers to, and all on any other series."""
        rows = [self._images.index.referenced(section.references) & self.rows for section in sections]
        referenced = {stack.series for stack in self._images.stacks_of(set().union(*rows))}
        is_vague = not referenced or not all(section.references for section in sections)
        moves = any(one.moves_against(other) for one, other in pairwise(stacks))
        if moves and is_vague and self._match.evidence != "ties":
            raise PlacementError(f"its images have several phases, and it doesn't say which it is of; {ASK_FOR_TIES}")
        found = np.zeros(len(sections), bool)
        for stack in stacks:
            members = set(stack.rows.tolist())
            takes_all = stack.series not in referenced
            frame = stack.first["frame_of_reference_uid"] if len(self._uids.frames_of_reference) > 1 else None
            chosen = [
                number
                for number, section in enumerate(sections)
                if (takes_all or not section.references or rows[number] & members)
                and (frame is None or section.frame_of_reference in (None, frame))
            ]
            chosen += _from_other_echoes(stack, stacks, sections, rows, chosen)
            if chosen:
                on_stack = [sections[number] for number in chosen]
                found[chosen] |= self._draw_on_stack(stack, on_stack, [rows[number] & members for number in chosen])
        for section, inside in zip(sections, found.tolist(), strict=True):
            self._count(section.structure, [[inside]])
            if not inside:
                self._leave_out_slices_under(section, stacks)

    def _leave_out_slices_under(self, section: Section, stacks: list[StackPhase]) -> None:
        """Leave out the slices at the position of a section whose image isn't cached: they may not be empty."""
        if self._images.index.referenced(section.references) & self.rows or not section.references:
            return
        for stack in stacks:
            for place in np.flatnonzero(np.abs(stack.depths - _middle(section) @ stack.normal) <= _ONE_PLANE):
                if not self._has(stack.records[place], section.structure):
                    self.rows.discard(stack.rows[place])

    def _draw_on_stack(self, stack: StackPhase, sections: list[Section], referenced: list[set[int]]) -> list[bool]:
        """Draw some sections, each as thick as the slice that it was drawn on. Returns which lie in the stack."""
        normal = _normal(sections, stack)
        depths = np.array([_middle(section) @ normal for section in sections])
        if normal is stack.normal and self._match.evidence != "ties":
            _check_references(stack, depths, referenced)
        if normal is stack.normal and sections[0].contour is not None:
            depths = _centred_on_their_slices(stack, depths, referenced)
        planes, reach = self._slices_drawn_on(stack, sections[0], normal, depths, any(referenced))
        slabs: dict[tuple[Structure, int], list[int]] = defaultdict(list)
        for number, (section, depth) in enumerate(zip(sections, depths, strict=True)):
            plane = int(np.abs(planes - depth).argmin())
            if abs(planes[plane] - depth) <= max(2 * _ON_SLICE * reach[plane].min(), _ONE_PLANE):
                slabs[section.structure, plane].append(number)
        drawings = [
            (
                numbers,
                self._slabs([sections[n] for n in numbers], stack, normal, planes[plane] + reach[plane] * (-1, 1)),
            )
            for (_, plane), numbers in slabs.items()
        ]
        found = [False] * len(sections)
        lost = []
        for _, volumes in drawings:
            for voxels in volumes:
                self._sample(stack, voxels)
        for numbers, volumes in drawings:
            for voxels in volumes:
                inside, small = self._find_small(stack, voxels)
                lost += small
                for number in numbers:
                    found[number] |= any(inside)
        for record, structure, mask in lost:
            self._draw(record, structure, mask)
        return found

    def _slices_drawn_on(
        self, stack: StackPhase, first: Section, normal: Floats, depths: Floats, is_referenced: bool
    ) -> tuple[Floats, Floats]:
        """The depths of the slices that some sections were drawn on, and how far each reaches down and up.

        They are the stack's own, or those of another cached series that the file names. Else the file's planes tell.
        """
        uids = self._uids
        is_tied = self._match.evidence == "ties"
        is_its_series = self._match.evidence in ("images", "series") or is_referenced
        on_slices = normal is stack.normal and _lie_on_slices(stack, depths, first)
        if is_its_series and first.contour is not None and not on_slices and not is_tied:
            raise PlacementError(f"its contours don't lie on the slices of its series; {ASK_FOR_TIES}")
        names_others = bool(uids.drawn_on or uids.listed or uids.series) and not is_its_series
        planes = np.sort(np.append(depths, self._planes @ normal))
        planes = planes[np.diff(planes, prepend=-np.inf) > _ONE_PLANE]
        gaps = np.diff(planes)
        is_regular = gaps.size > 1 and np.isclose(gaps, gaps.min(), rtol=0.02).sum() > 1
        if on_slices and (is_referenced or not (first.spacing or names_others or (is_regular and not is_its_series))):
            return stack.depths, np.column_stack([stack.half_widths, stack.half_widths])
        for other in self._named_stacks if names_others and not first.spacing else ():
            sign = np.sign(other.normal @ normal)
            if abs(other.normal @ normal) > 0.9999 and _lie_on_slices(other, sign * depths, first):
                return sign * other.depths, np.column_stack([other.half_widths, other.half_widths])
        stated = first.spacing or first.thickness
        if not (stated or gaps.size or names_others or on_slices or is_tied):
            raise PlacementError(
                f"its contours don't lie on the slices of any series in its frame of reference; {ASK_FOR_TIES}"
            )
        return planes, _reach(gaps, stated, stack.thinnest)

    @cached_property
    def _planes(self) -> Floats:
        return self._file.planes()

    @cached_property
    def _named_stacks(self) -> list[StackPhase]:
        """The cached stacks that the file refers to."""
        images = self._images
        rows = images.index.referenced(self._uids.drawn_on) or images.index.rows_with_any(
            "series_uid", self._uids.series
        )
        return images.stacks_of(rows)

    def _slabs(self, sections: list[Section], stack: StackPhase, normal: Floats, span: Floats) -> list[Voxels]:
        """The sections of one structure on one plane, as layers of voxels that fill a span along their normal."""
        structure = sections[0].structure
        if sections[0].contour is None:
            layers = [(section.pixels, section.affine) for section in sections]
        else:
            layers = [_filled([section.contour for section in sections], stack, normal, span.mean())]
        slabs = []
        for pixels, affine in layers:
            if pixels and affine is not None:
                x0, y0 = pixels.box[:2]
                origin = affine[:3] @ (x0, y0, 0, 1)
                slab = affine.copy()
                slab[:3, 2] = normal * (span[1] - span[0])
                slab[:3, 3] = origin + normal * (span.mean() - origin @ normal)
                slabs.append(Voxels(structure, pixels.cropped()[None], slab))
        return slabs

    def _draw_volume(self, stack: StackPhase, voxels: Voxels) -> list[bool]:
        """Draw a label map's structure. Returns which of its layers lie within the stack."""
        spans = [np.flatnonzero(voxels.mask.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
        affine = voxels.affine.copy()
        affine[:3, 3] += affine[:3, :3] @ [span[0] for span in spans[::-1]]
        voxels = voxels._replace(mask=voxels.mask[tuple(slice(span[0], span[-1] + 1) for span in spans)], affine=affine)
        self._sample(stack, voxels)
        inside, lost = self._find_small(stack, voxels)
        for record, structure, mask in lost:
            self._draw(record, structure, mask)
        return inside

    def _sample(self, stack: StackPhase, voxels: Voxels) -> None:
        """Set the pixels whose centres lie in a set voxel."""
        reach = raster.corners(voxels.affine, voxels.mask.shape) @ stack.normal
        for place in np.flatnonzero((stack.depths > reach.min() - 0.1) & (stack.depths < reach.max() + 0.1)):
            record = stack.records[place]
            mask = raster.sample_voxels(voxels.mask, voxels.affine, source_placement(record), source_shape(record))
            self._draw(record, voxels.structure, mask)

    def _find_small(self, stack: StackPhase, voxels: Voxels) -> tuple[list[bool], list[tuple[Record, Structure, Mask]]]:
        """Which layers lie within the stack; and for each that fell between its pixels, a mask on the nearest slice."""
        inside = []
        lost = []
        for z in np.flatnonzero(voxels.mask.any(axis=(1, 2))).tolist():
            y, x = divmod(int(voxels.mask[z].argmax()), voxels.mask.shape[2])
            point = voxels.affine[:3] @ (x, y, z, 1)
            offsets = point @ stack.normal - stack.depths
            nearest, *others = np.argsort(np.abs(offsets))[:2].tolist()
            record = stack.records[nearest]
            placement = source_placement(record)
            pixel = np.floor(placement.from_patient(point)).astype(int)
            in_frame = bool((pixel >= 0).all() and (pixel < source_shape(record)[::-1]).all())
            in_slice = abs(offsets[nearest]) <= stack.half_widths[nearest] + _EDGE
            beside = [nearest, *(others if abs(offsets[nearest]) > _ONE_PLANE else ())]
            is_drawn = any(self._has(stack.records[place], voxels.structure) for place in beside)
            inside.append(in_slice and (in_frame or is_drawn))
            if in_slice and in_frame and not is_drawn:
                through = Placement(placement.corner + stack.normal * offsets[nearest], placement.steps)
                mask = raster.sample_voxels(voxels.mask, voxels.affine, through, source_shape(record))
                mask[pixel[1], pixel[0]] |= not mask.any()
                lost.append((record, voxels.structure, mask))
        return inside, lost


def _from_other_echoes(
    stack: StackPhase, stacks: list[StackPhase], sections: list[Section], rows: list[set[int]], chosen: list[int]
) -> list[int]:
    """The sections that were drawn on another echo of a stack, on planes where it has none of their structure."""

    def place(number: int) -> tuple[Structure, float]:
        return sections[number].structure, round(float(_middle(sections[number]) @ stack.normal), 1)

    echoes = [echo for echo in stacks if echo is not stack and (echo.series, echo.phase) == (stack.series, stack.phase)]
    members = {row for echo in echoes if np.array_equal(echo.depths, stack.depths) for row in echo.rows.tolist()}
    taken = set(map(place, chosen))
    return [number for number, drawn_on in enumerate(rows) if drawn_on & members and place(number) not in taken]


def _middle(section: Section) -> Floats:
    """A point in the plane of a section."""
    if section.contour is not None:
        return section.contour.mean(axis=0)
    assert section.affine is not None
    return section.affine[:3, 3]


def _normal(sections: list[Section], stack: StackPhase) -> Floats:
    """The normal that some sections share. It is the stack's own if they are parallel to its slices."""
    contours = [section.contour for section in sections if section.contour is not None]
    normals = np.array([section.affine[:3, 2] for section in sections if section.affine is not None])

    def suits(normal: Floats) -> bool:
        flat = all(np.ptp(contour @ normal) <= 2 * _ON_SLICE * stack.thinnest for contour in contours)
        return flat and (not normals.size or np.abs(normals @ normal).min() > 0.9999)

    if suits(stack.normal):
        return stack.normal
    if contours:
        widest = max(contours, key=lambda contour: np.ptp(contour, axis=0).sum())
        normal = np.linalg.svd(widest - widest.mean(axis=0), full_matrices=False)[2][-1]
    else:
        normal = normals[0]
    if not suits(normal):
        raise PlacementError("its contours or frames are not parallel to each other")
    return normal


def _lie_on_slices(stack: StackPhase, depths: Floats, first: Section) -> bool:
    """Whether all depths within a stack are those of its slices, or of missing ones."""
    within = depths[
        (depths > stack.depths[0] - stack.half_widths[0]) & (depths < stack.depths[-1] + stack.half_widths[-1])
    ]
    misses = np.abs(within[:, None] - stack.depths).min(axis=1) / stack.thinnest
    slack = _FRAME_ON_SLICE if first.contour is None else _ON_SLICE
    return bool(((misses <= slack) | (misses >= 1 - slack)).all())


def _check_references(stack: StackPhase, depths: Floats, referenced: list[set[int]]) -> None:
    """Raise if sections lie on other slices than they refer to. A writer may give all of them one image."""
    single = [(depth, min(rows)) for depth, rows in zip(depths.tolist(), referenced, strict=True) if len(rows) == 1]
    places = dict(zip(stack.rows.tolist(), stack.depths.tolist(), strict=True))
    if len({row for _, row in single}) > 1 and any(
        abs(depth - places[row]) > 0.7 * stack.thinnest for depth, row in single
    ):
        raise PlacementError(
            "it lies on other slices than it refers to; to go by its positions, tie it to its stack with ties="
        )


def _centred_on_their_slices(stack: StackPhase, depths: Floats, referenced: list[set[int]]) -> Floats:
    """Move the depth of each contour that lies within the one slice that it refers to, to the middle of that slice.

    Contours on several planes within one slice stay where they are, since they would cancel each other out.
    """
    places = {row: place for place, row in enumerate(stack.rows.tolist())}
    within: dict[int, list[int]] = defaultdict(list)
    for number, rows in enumerate(referenced):
        if len(rows) == 1:
            place = places[min(rows)]
            if abs(depths[number] - stack.depths[place]) <= stack.half_widths[place] + _EDGE:
                within[place].append(number)
    centred = depths.copy()
    for place, numbers in within.items():
        if np.ptp(depths[numbers]) <= _ONE_PLANE:
            centred[numbers] = stack.depths[place]
    return centred


def _reach(gaps: Floats, stated: float | None, otherwise: float) -> Floats:
    """How far each of a file's planes reaches downwards and upwards: half way to the next slice of its own series."""
    repeats = np.isclose(gaps, np.append(gaps[1:], 0), rtol=0.02) | np.isclose(gaps, np.append(0, gaps[:-1]), rtol=0.02)
    usable = gaps <= np.where(repeats, _THICKEST, _THICKEST_SEEN_ONCE)
    thinnest = min(stated, gaps.min(initial=np.inf)) if stated else gaps[usable].min() if usable.any() else otherwise
    adjacent = (gaps < 1.5 * thinnest) | (repeats & usable & (stated is None))
    halves = np.where(adjacent, gaps, thinnest) / 2
    return np.column_stack([np.append(thinnest / 2, halves), np.append(halves, thinnest / 2)])


def _filled(
    contours: Iterable[Floats | None], stack: StackPhase, normal: Floats, depth: float
) -> tuple[Piece | None, Floats]:
    """Fill the contours of one plane. Returns the pixels and their affine: the stack's, if the plane is parallel."""
    outlines = [contour for contour in contours if contour is not None]
    record = stack.records[int(np.abs(stack.depths - depth).argmin())]
    placement = source_placement(record)
    shape = source_shape(record)
    if normal is not stack.normal:
        step = min(np.linalg.norm(placement.steps, axis=1).min(), stack.thinnest) / 2
        axes = np.linalg.svd(normal[None])[2][1:]
        points = np.concatenate(outlines) @ axes.T
        placement = Placement((points.min(axis=0) - step) @ axes + normal * depth, axes * step)
        width, height = (np.ptp(points, axis=0) / step).astype(int).clip(max=4096) + 3
        shape = height, width
    flat = [placement.from_patient(outline) for outline in outlines]
    mask = raster.fill_contours(flat, shape)
    x, y = np.floor(flat[0].mean(axis=0)).astype(int)
    if not mask.any() and 0 <= x < shape[1] and 0 <= y < shape[0]:  # it holds no pixel's centre
        mask[y, x] = True
    affine = np.eye(4)
    affine[:3] = np.column_stack([*placement.steps, normal, placement.to_patient((0.5, 0.5))])
    return Piece.of(mask), affine
