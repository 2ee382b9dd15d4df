"""Telling mask files apart by their content, and reading all those of a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from dicomprep.errors import Skip
from dicomprep.labels.classes import Classes
from dicomprep.labels.masks.canvas import Canvas
from dicomprep.labels.masks.catalogue import Catalogue, Misfit
from dicomprep.labels.masks.label_maps import read_label_map
from dicomprep.labels.masks.pictures import read_picture
from dicomprep.labels.masks.rtstruct import read_rtstruct
from dicomprep.labels.masks.seg import read_seg
from dicomprep.limits import Limits
from dicomprep.readers.blame import blaming_the_file
from dicomprep.readers.blob import Blob, inflate
from dicomprep.readers.dicom import DicomImage
from dicomprep.readers.header.parse import CUT_SHORT, parse
from dicomprep.readers.sniff import HEAD, PICTURES, VOLUMES, sniff
from dicomprep.readers.volumes import VolumeImage
from dicomprep.sources.listing import litter


class NoMask(Misfit):
    """A file is of another kind, which in a folder is no fault."""


def read_file(path: Path, name: Path, catalogue: Catalogue, classes: Classes, notes: list[str]) -> Canvas:
    """Read one file of any kind. `name` is the part of its path that may say whose it is. Raises `Misfit`."""
    misfit: Misfit = NoMask("it is no RTSTRUCT, SEG, NIfTI, NRRD, MetaImage or picture")
    try:
        with blaming_the_file(), path.open("rb") as file:
            blob = Blob(file, os.fstat(file.fileno()).st_size, str(path))
            blob = inflate(blob, gzip=True) if sniff(blob.peek(0, HEAD)) == "gzip" else blob
            kind = sniff(blob.peek(0, HEAD))
            try:
                if kind == "dicom":
                    return _read_dicom(blob, catalogue, classes, notes)
                if kind in VOLUMES:
                    return read_label_map(VolumeImage(blob, kind, Limits()), name, catalogue, classes, notes)
                if kind in PICTURES:
                    return read_picture(path, name, catalogue, classes)
            except Misfit as error:
                misfit = error
    except Skip as skip:
        raise Misfit(skip.detail.splitlines()[0]) from skip
    raise misfit


def _read_dicom(blob: Blob, catalogue: Catalogue, classes: Classes, notes: list[str]) -> Canvas:
    header = parse(blob, Limits()).header
    modality = header.text("Modality")
    if modality == "SEG":
        return read_seg(DicomImage(blob, Limits()), catalogue, classes, notes)
    if modality != "RTSTRUCT":
        raise NoMask(f"it is a DICOM file of modality {modality}, not RTSTRUCT or SEG")
    if CUT_SHORT in header.repairs:
        raise Misfit("the file is truncated")
    return read_rtstruct(header, catalogue, classes, notes)


def files_in(folder: Path, catalogue: Catalogue) -> Iterator[Path]:
    """The files under a folder, without the cache's own images."""
    roots = catalogue.cache.sources
    index = catalogue.cache.columns("source", "path", "modality").to_pylist()
    images = {os.path.join(roots[r["source"]], r["path"]) for r in index if r["modality"] != "SEG"}
    for path in sorted(folder.resolve().rglob("*")):
        if path.is_file() and str(path) not in images and not litter(path.as_posix()):
            yield path
