"""Putting what an annotation draws on the source frames of its owner's rows, for every format."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from operator import itemgetter

import numpy as np

from dicomprep.arrays import Floats
from dicomprep.glossary import Record
from dicomprep.labels.masks.annotation import Annotation, Choose, Section, Structure, Voxels
from dicomprep.labels.masks.catalogue import Catalogue, StackPhase, source_shape
from dicomprep.labels.masks.owners import TIE, Owner
from dicomprep.labels.masks.store import Piece
from dicomprep.labels.names import PlacementError
from dicomprep.space import raster
from dicomprep.space.patient import Placement, source_placement
from dicomprep.space.raster import Mask

_ON_SLICE = 0.3  # of the gap: how far from its slice a contour may lie
_FRAME_ON_SLICE = 0.05  # likewise for a frame, whose position is copied from its image
_ONE_PLANE = 0.1  # mm
_THICKEST = 10.5  # mm; planes that are further apart have undrawn slices between them
_THICKEST_SEEN_ONCE = 6.5  # mm; likewise for a gap that doesn't repeat
_EDGE = 1e-3  # mm; of two slabs that meet at a slice, the upper one has it


class Placer:
    """Places one annotation.

    Attributes:
        rows: Those that it annotates, whether or not it draws on them.
        pieces: Its masks by row and structure, at the size of their sources.
    """

    def __init__(self, catalogue: Catalogue, annotation: Annotation, owner: Owner) -> None:
        self._catalogue = catalogue
        self._annotation = annotation
        self._claims = annotation.claims
        self._owner = owner
        self.rows: set[int] = set()
        self.pieces: dict[tuple[int, Structure], Piece] = {}
        self._inside: Counter[Structure] = Counter()
        self._outside: Counter[Structure] = Counter()

    def place(self, choose: Choose) -> None:
        """Draw the chosen structures. Raises `PlacementError`."""
        stacks = [] if self._claims.is_flat else self._catalogue.stacks_of(self._owner.rows)
        phases = sorted({stack.phase for stack in stacks})
        sections = []
        has_phases = False
        for stack in stacks:
            self._check_place(stack)
            self.rows.update(stack.rows.tolist())
        for drawing in self._annotation.drawings(choose, len(phases)):
            if isinstance(drawing, Section):
                sections.append(drawing)
                continue
            has_phases = drawing.phase is not None
            own = [stack for stack in stacks if drawing.phase is None or stack.phase == phases[drawing.phase]]
            self._count(drawing.structure, [self._draw_volume(stack, drawing) for stack in own])
        if not stacks:
            self._draw_flat(sections)
        elif not has_phases and (sections or self._inside or self._outside):
            self._draw_sections(stacks, sections)
        self._add_listed()
        if self._outside and not self._inside:
            raise PlacementError("it lies outside its images")
        self._annotation.notes += [f"part of {own.name!r} lies outside its images" for own in self._outside]

    def _check_place(self, stack: StackPhase) -> None:
        grid = self._claims.grid
        if grid is None or np.any(grid.affine[:3, 3]) or stack.has_grid(grid):
            return
        if sorted(grid.shape) == sorted((len(stack.rows), *source_shape(stack.first))):
            raise PlacementError("it has the shape of its images, but not their place; save it with their affine")

    def _add_listed(self) -> None:
        """A SEG may leave out the empty frames of the single images that it lists."""
        if not self._annotation.annotates_listed:
            return
        catalogue = self._catalogue
        series_of = itemgetter("patient_id", "series_uid")
        own = {series_of(catalogue.records[row]) for row in self._owner.rows}
        for row in catalogue.referenced(self._claims.listed):
            is_single = self._claims.is_flat or all(len(stack.rows) == 1 for stack in catalogue.stacks_of([row]))
            if is_single and series_of(catalogue.records[row]) in own:
                self.rows.add(row)

    def _count(self, structure: Structure, found: list[list[bool]]) -> None:
        """Note which parts of a drawing lie in none of the stacks."""
        for part in zip(*found, strict=True):
            (self._inside if any(part) else self._outside)[structure] += 1

    def _draw(self, record: Record, structure: Structure, mask: Mask) -> None:
        if earlier := self.pieces.get((record["row"], structure)):
            earlier.paint(mask)
        if piece := Piece.of(mask):
            self.pieces[record["row"], structure] = piece

    def _has(self, record: Record, structure: Structure) -> bool:
        return (record["row"], structure) in self.pieces

    def _draw_flat(self, sections: list[Section]) -> None:
        """For drawings or images without a place in the patient, such as pictures and radiographs."""
        rows = sorted(self._owner.rows)
        pages = self._annotation.pages
        self.rows.update(rows)
        if not self._claims.is_dicom and pages != len(rows):
            path = self._catalogue.records[rows[0]]["path"]
            raise PlacementError(f"{path} has {len(rows)} frames; name each mask like a.frame0.png")
        for section in sections:
            own = rows if section.page is None else [rows[section.page]]
            if section.references and self._owner.evidence != "series":
                referenced = self._catalogue.referenced(section.references) & self._owner.rows
                own = sorted(referenced) if referenced or self._owner.evidence != "ties" else own
            if section.contour is not None:
                raise PlacementError("it has contours, and its images have no place in the patient")
            if len(own) > 1 or self._owner.evidence in ("series", "frame of reference"):
                raise PlacementError(
                    f"it has no positions to go by, and doesn't say which image each frame is of; {TIE}"
                )
            for record in map(self._catalogue.records.__getitem__, own):
                if section.shape != source_shape(record):
                    sizes = ("{} x {}".format(*shape) for shape in (section.shape, source_shape(record)))
                    raise PlacementError(
                        f"it has the wrong size: {next(sizes)}, where {record['path']} has {next(sizes)}"
                    )
                if section.pixels:
                    self._draw(record, section.structure, section.pixels.unpacked(source_shape(record)))

    def _draw_sections(self, stacks: list[StackPhase], sections: list[Section]) -> None:
        """In a series that they refer to, each goes on the stack of its images. Other series get all of them."""
        rows = [self._catalogue.referenced(section.references) & self.rows for section in sections]
        referenced = {stack.series for stack in self._catalogue.stacks_of(set().union(*rows))}
        is_vague = not referenced or not all(section.references for section in sections)
        moves = any(one.moves_against(other) for one, other in pairwise(stacks))
        if moves and is_vague and self._owner.evidence != "ties":
            raise PlacementError(f"its images have several phases, and it doesn't say which it is of; {TIE}")
        found = np.zeros(len(sections), bool)
        for stack in stacks:
            members = set(stack.rows.tolist())
            takes_all = stack.series not in referenced
            frame = stack.first["frame_of_reference_uid"] if len(self._claims.frames_of_reference) > 1 else None
            chosen = [
                number
                for number, section in enumerate(sections)
                if (takes_all or not section.references or rows[number] & members)
                and (frame is None or section.frame_of_reference in (None, frame))
            ]
            chosen += _from_other_echoes(stack, stacks, sections, rows, chosen)
            if chosen:
                own = [sections[number] for number in chosen]
                found[chosen] |= self._draw_on_stack(stack, own, [rows[number] & members for number in chosen])
        for section, inside in zip(sections, found.tolist(), strict=True):
            self._count(section.structure, [[inside]])
            if not inside:
                self._leave_out_slices_under(section, stacks)

    def _leave_out_slices_under(self, section: Section, stacks: list[StackPhase]) -> None:
        """A section whose own image isn't cached goes nowhere, but a slice in its place is then no sure negative."""
        if self._catalogue.referenced(section.references) & self.rows or not section.references:
            return
        for stack in stacks:
            for place in np.flatnonzero(np.abs(stack.depths - _middle(section) @ stack.normal) <= _ONE_PLANE):
                if not self._has(stack.records[place], section.structure):
                    self.rows.discard(stack.rows[place])

    def _draw_on_stack(self, stack: StackPhase, sections: list[Section], referenced: list[set[int]]) -> list[bool]:
        """Draw some sections, each as thick as the slice that it was drawn on. Says which lie within the stack."""
        normal = _normal(sections, stack)
        depths = np.array([_middle(section) @ normal for section in sections])
        if normal is stack.normal and self._owner.evidence != "ties":
            _check_references(stack, depths, referenced)
        planes, reach = self._slices_drawn_on(stack, sections[0], normal, depths, any(referenced))
        slabs: dict[tuple[Structure, int], list[int]] = defaultdict(list)
        for number, (section, depth) in enumerate(zip(sections, depths, strict=True)):
            plane = int(np.abs(planes - depth).argmin())
            if abs(planes[plane] - depth) <= max(2 * _ON_SLICE * reach[plane].min(), _ONE_PLANE):
                slabs[section.structure, plane].append(number)
        drawings = [
            (own, self._slabs([sections[n] for n in own], stack, normal, planes[plane] + reach[plane] * (-1, 1)))
            for (_, plane), own in slabs.items()
        ]
        found = [False] * len(sections)
        lost = []
        for _, volumes in drawings:
            for voxels in volumes:
                self._sample(stack, voxels)
        for own, volumes in drawings:
            for voxels in volumes:
                inside, small = self._find_small(stack, voxels)
                lost += small
                for number in own:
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
        claims = self._claims
        is_tied = self._owner.evidence == "ties"
        is_own = self._owner.evidence in ("images", "series") or is_referenced
        on_slices = normal is stack.normal and _lie_on_slices(stack, depths, first)
        if is_own and first.contour is not None and not on_slices and not is_tied:
            raise PlacementError(f"its contours don't lie on the slices of its series; {TIE}")
        names_others = bool(claims.drawn_on or claims.listed or claims.series) and not is_own
        planes = np.sort(np.append(depths, self._planes @ normal))
        planes = planes[np.diff(planes, prepend=-np.inf) > _ONE_PLANE]
        gaps = np.diff(planes)
        is_regular = gaps.size > 1 and np.isclose(gaps, gaps.min(), rtol=0.02).sum() > 1
        if on_slices and (is_referenced or not (first.spacing or names_others or (is_regular and not is_own))):
            return stack.depths, np.column_stack([stack.half_widths, stack.half_widths])
        for other in self._named_stacks if names_others and not first.spacing else ():
            sign = np.sign(other.normal @ normal)
            if abs(other.normal @ normal) > 0.9999 and _lie_on_slices(other, sign * depths, first):
                return sign * other.depths, np.column_stack([other.half_widths, other.half_widths])
        stated = first.spacing or first.thickness
        if not (stated or gaps.size or names_others or on_slices or is_tied):
            raise PlacementError(f"its contours don't lie on the slices of any series in its frame of reference; {TIE}")
        return planes, _reach(gaps, stated, stack.thinnest)

    @cached_property
    def _planes(self) -> Floats:
        return self._annotation.planes()

    @cached_property
    def _named_stacks(self) -> list[StackPhase]:
        catalogue = self._catalogue
        rows = catalogue.referenced(self._claims.drawn_on) or catalogue.with_uid("series_uid", self._claims.series)
        return catalogue.stacks_of(rows)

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
        """Draw a label map's structure. Says which of its layers lie within the stack."""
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
        """Which layers lie within the stack; and masks on the nearest slice for those that fell between its pixels."""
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

    echoes = [own for own in stacks if own is not stack and own.series == stack.series and own.phase == stack.phase]
    members = {row for own in echoes if np.array_equal(own.depths, stack.depths) for row in own.rows.tolist()}
    taken = set(map(place, chosen))
    return [number for number, own in enumerate(rows) if own & members and place(number) not in taken]


def _middle(section: Section) -> Floats:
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
    """The inside of some contours on one plane as pixels, with their affine. They are the stack's if they can be."""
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
