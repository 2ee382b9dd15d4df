"""The mask files of a join: finding them, telling their formats apart by their content, and placing each."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dicomprep.cache.conditions import Condition
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError, SettingError, Skip
from dicomprep.labels.classes import Classes
from dicomprep.labels.keys import without_suffix
from dicomprep.labels.masks.annotation import Annotation, Structure
from dicomprep.labels.masks.canvas import ONES, JoinReport, Placed
from dicomprep.labels.masks.catalogue import Catalogue
from dicomprep.labels.masks.label_maps import LabelMap
from dicomprep.labels.masks.owners import OfOtherRows, Origin, Resolver
from dicomprep.labels.masks.pictures import Picture
from dicomprep.labels.masks.placing import Placer
from dicomprep.labels.masks.rtstruct import StructureSet
from dicomprep.labels.masks.seg import Segmentation
from dicomprep.labels.names import PlacementError, says_mask
from dicomprep.limits import Limits
from dicomprep.readers.blame import blaming_the_file
from dicomprep.readers.blob import Blob, inflate
from dicomprep.readers.dicom.dicom_image import DicomImage
from dicomprep.readers.dicom.parse import CUT_SHORT, parse
from dicomprep.readers.sniff import FORMATS, HEAD, PICTURES, VOLUMES, sniff
from dicomprep.readers.volume_files import open_volume
from dicomprep.sources.base import Access, SourceFile, litter
from dicomprep.text import printable

_DEPTH = 3  # at least so many parts of a path may say whose a file is
_MOST_ASKED_FOR = 200  # patients; for more, a PACS is asked for all its masks


class NoMask(PlacementError):
    """A file is of another kind, which in a folder is no fault."""


def find_files(paths: list[Path | str], cache: Cache) -> dict[Path, Origin]:
    """Some files, and those of some folders but for the cache's own images. A text is the URL of a PACS."""
    images = _images_of(cache)
    files: dict[Path, Origin] = {}
    for given in paths:
        if isinstance(given, str):
            files |= _files_on_a_pacs(given, cache)
        elif given.is_dir():
            above = len(given.resolve().parts) - 1
            files |= {path: Origin(path, max(len(path.parts) - above, _DEPTH)) for path in _files_in(given, images)}
        else:
            path = Path(os.path.abspath(given))
            files[path] = Origin(path, _DEPTH, is_named=True)
    return files


def _files_on_a_pacs(url: str, cache: Cache) -> dict[Path, Origin]:
    """The SEG and RTSTRUCT files of the cache's patients. Only what they refer to says whose they are."""
    from dicomprep.sources.dicomweb.pacs import Pacs

    patients = cache.records("patient_id")[0].unique().to_pylist()
    conditions = [Condition("Modality", "=", ("SEG", "RTSTRUCT"), "CS")]
    if None not in patients and len(patients) <= _MOST_ASKED_FOR:
        conditions.append(Condition("PatientID", "=", tuple(patients)))
    access = Access(conditions=tuple(conditions))
    ((root, start),) = Pacs(access.admit(url), 0, access).resolve()
    pacs = Pacs(root, 0, access)
    paths = [
        path for file in pacs.list(start) for path in (pacs.instances(file.path) if file.is_bundle else [file.path])
    ]
    names = [Path("PACS", path.rpartition("/")[2]) for path in paths]
    return {name: Origin(name, 0, remote=SourceFile(pacs, path)) for name, path in zip(names, paths, strict=True)}


def place_files(
    files: dict[Path, Origin],
    ties: dict[Path, set[int]],
    catalogue: Catalogue,
    wanted: set[int],
    classes: Classes,
    report: JoinReport,
) -> list[Placed]:
    """Place some files. One that the user named must fit."""
    tied = _tied_files(ties, files, catalogue)
    resolver = Resolver(catalogue, wanted, files)
    shared = len(Path(os.path.commonpath([path.parent for path in files] or [Path()])).parts)
    placed = []
    lost = []
    for path, origin in files.items():
        own = origin._replace(tied=tied.get(path), is_alone=len(files) == 1)
        try:
            placed.append(_place(own, shared, resolver, catalogue, classes))
            placed[-1].rows &= wanted
        except PlacementError as problem:
            if origin.is_named:
                raise DicomprepError(printable(f"Can't place the mask {path}: {problem}.")) from problem
            is_fault = not isinstance(problem, NoMask | OfOtherRows)
            report.refuse(path, str(problem), is_fault)
            if is_fault:
                lost.append(own)
    for origin in lost:
        for file in _of_the_same_images(origin, placed, resolver):
            file.may_lack_values = True
    return placed


def _of_the_same_images(lost: Origin, placed: list[Placed], resolver: Resolver) -> list[Placed]:
    """The placed files that a lost one may have added values to: by its tie, its name, or else its folder."""
    rows = lost.tied
    if rows is None:
        with suppress(PlacementError):
            rows = resolver.names.of_file(lost.path, lost.depth).rows
    if rows is not None:
        return [file for file in placed if not file.rows.isdisjoint(rows)]
    beside = [file for file in placed if Path(file.file).parent == lost.path.parent]
    return beside if all(file.rows == beside[0].rows for file in beside) else []


def _tied_files(ties: dict[Path, set[int]], files: Iterable[Path], catalogue: Catalogue) -> dict[Path, set[int]]:
    """The rows of each file that is tied itself, or by a folder that holds it."""
    tied = {}
    unused = set(ties)
    for file in files if ties else ():
        if place := next((place for place in (file.resolve(), *file.parents) if place in ties), None):
            tied[file] = ties[place] & catalogue.records.keys()
            if tied[file]:
                unused.discard(place)
    if unused:
        raise SettingError(
            printable(f"ties names {min(unused)}, which is not among the masks, or is tied to no image.")
        )
    return tied


def _place(origin: Origin, shared: int, resolver: Resolver, catalogue: Catalogue, classes: Classes) -> Placed:
    """Place one file. The first `shared` parts of its path are those of all files, and so name no structure."""
    with _opened(origin) as annotation:
        owner = resolver.find(annotation.claims, origin)
        parts = [*origin.path.parent.parts, "" if annotation.claims.is_flat else without_suffix(origin.path.name)]
        near = parts[: -origin.depth - 1 : -1] if annotation.by_value else []
        words = [resolver.names.other_words(part) for part in near]
        file_names = tuple(dict.fromkeys(filter(None, words + near[:2])))
        structures: dict[Structure, None] = {}

        def choose(structure: Structure) -> bool:
            structures[structure] = None
            return classes.wants(structure.name, *structure.aliases, *file_names) or (
                annotation.by_value and structure.name in ONES and classes.wants(*ONES)
            )

        placer = Placer(catalogue, annotation, owner)
        placer.place(choose)
    return Placed(
        str(origin.path),
        owner.evidence,
        placer.rows,
        list(structures),
        placer.pieces,
        annotation.notes,
        by_value=annotation.by_value,
        word=next(filter(None, words[: len(parts) - shared]), ""),
        file_names=file_names,
    )


@contextmanager
def _opened(origin: Origin) -> Iterator[Annotation]:
    """A mask file of any format. Whatever is wrong with it, now or when it is read, raises `PlacementError`."""
    problem = None
    try:
        with blaming_the_file(), origin.remote.blob() if origin.remote else _local_blob(origin.path) as blob:
            try:
                yield _annotation(blob, origin.path)
            except PlacementError as error:
                problem = error
    except Skip as skip:
        raise PlacementError(skip.detail.splitlines()[0]) from skip
    if problem:
        raise problem


def _local_blob(path: Path) -> Blob:
    size = path.stat().st_size
    return Blob(path.open("rb"), size, str(path))


def _annotation(blob: Blob, path: Path) -> Annotation:
    blob = inflate(blob, gzip=True) if sniff(blob.peek(0, HEAD)) == "gzip" else blob
    kind = sniff(blob.peek(0, HEAD))
    if kind in VOLUMES:
        return LabelMap(open_volume(blob, kind, Limits()))
    if kind in PICTURES:
        return Picture(path)
    if kind != "dicom":
        raise NoMask("it is no RTSTRUCT, SEG, NIfTI, NRRD, MetaImage or picture")
    header = parse(blob, Limits()).header
    modality = header.text("Modality")
    if modality == "SEG":
        return Segmentation(DicomImage(blob, Limits()))
    if modality != "RTSTRUCT":
        raise NoMask(f"it is a DICOM file of modality {modality}, not RTSTRUCT or SEG")
    if CUT_SHORT in header.repairs:
        raise PlacementError("the file is truncated")
    return StructureSet(header)


def _images_of(cache: Cache) -> set[str]:
    """The paths of a cache's own images. A SEG is none, and nor is a volume or a picture that is called a mask."""
    roots = cache.sources
    index = cache.records("source", "path", "modality", "encoding").to_pylist()
    return {
        os.path.join(roots[record["source"]], record["path"])
        for record in index
        if record["modality"] != "SEG" and not (record["encoding"] in FORMATS and says_mask(Path(record["path"])))
    }


def _files_in(folder: Path, images: set[str]) -> list[Path]:
    """The files under a folder, but for some images. Links are followed, and a folder is read once."""
    found = []
    seen = set()
    for parent, folders, names in os.walk(folder.resolve(), followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort(key=lambda name: (os.path.islink(os.path.join(parent, name)), name))
        paths = (Path(parent, name) for name in names if os.path.join(real, name) not in images)
        found += [path for path in paths if str(path) not in images and path.is_file() and not litter(path.as_posix())]
    return sorted(found)
