"""Opening any file by its content."""

from collections.abc import Collection, Iterable

from dicomprep.errors import Skip
from dicomprep.glossary import Record
from dicomprep.limits import Limits
from dicomprep.readers.blob import Blob, inflate
from dicomprep.readers.dicom.columns import header_columns
from dicomprep.readers.dicom.dicom_image import DicomImage
from dicomprep.readers.dicom.parse import parse
from dicomprep.readers.image import Image
from dicomprep.readers.sniff import ARCHIVES, HEAD, PICTURES, sniff


def open_image(blob: Blob, limits: Limits, formats: Collection[str]) -> Image:
    """DICOM, or one of `formats`. Raises `Skip` for all else, with the reason "archive" for an archive."""
    blob, kind = _unwrapped(blob)
    if kind == "dicom":
        return DicomImage(blob, limits)
    if blob.size == 0:
        raise Skip("empty", "the file is empty")
    if kind in ARCHIVES and blob.size is not None:
        raise Skip("archive", f"a {kind} archive; dp.ingest reads what is inside")
    if kind == "packed":
        raise Skip("unsupported", "packed with bzip2, xz, zstd, 7z or RAR; unpack it, or repack it as zip or tar.gz")
    if kind == "litter":
        raise Skip("litter", "a macOS housekeeping file")
    if kind in (None, "gzip", *ARCHIVES):
        raise Skip("not-dicom", "not a DICOM file")
    if kind not in formats:
        raise Skip("other-format", f"a {kind} file; include these with --formats {kind}")
    if kind in PICTURES:
        from dicomprep.readers.pictures import Picture

        return Picture(blob, kind, limits)
    from dicomprep.readers.volume_files import open_volume

    return open_volume(blob, kind, limits)


def columns_in(blob: Blob, limits: Limits, names: Iterable[str]) -> Record:
    """Some `header_columns` of a file's header, also where it holds no image, or a damaged one."""
    blob, kind = _unwrapped(blob)
    return header_columns(parse(blob, limits).header, names) if kind == "dicom" else {}


def _unwrapped(blob: Blob) -> tuple[Blob, str | None]:
    """A file's content, without any gzip around it, and its kind."""
    kind = sniff(blob.peek(0, HEAD))
    if kind != "gzip":
        return blob, kind
    blob = inflate(blob, gzip=True)
    return blob, sniff(blob.peek(0, HEAD))
