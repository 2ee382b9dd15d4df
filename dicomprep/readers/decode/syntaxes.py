"""Transfer syntaxes (PS3.5 annex A), by how they store pixels."""

RLE = "1.2.840.10008.1.2.5"
DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"
UNCOMPRESSED_FRAMES = "1.2.840.10008.1.2.1.98"
#: Their frames are packed samples, which may begin with any bytes.
PACKED = (RLE, DEFLATED_FRAMES, UNCOMPRESSED_FRAMES)
#: GE's private one, whose header is little endian and whose pixels are big endian.
GE_BIG_PIXELS = "1.2.840.113619.5.2"
_PAPYRUS = "1.2.840.10008.1.20"
#: Uncompressed. The empty one is that of files without file meta.
NATIVE = (
    *("", "1.2.840.10008.1.2", "1.2.840.10008.1.2.1", "1.2.840.10008.1.2.1.99", "1.2.840.10008.1.2.2"),
    *(GE_BIG_PIXELS, _PAPYRUS),
)
#: The JPEG 2000 syntaxes that allow loss, with either wavelet.
MAYBE_LOSSY = ("1.2.840.10008.1.2.4.91", "1.2.840.10008.1.2.4.93", "1.2.840.10008.1.2.4.203")


def is_jpeg(syntax: str) -> bool:
    """Whether it is one of JPEG, JPEG-LS and JPEG 2000."""
    family, _, number = syntax.rpartition(".")
    return (
        family == "1.2.840.10008.1.2.4"
        and number.isdecimal()
        and (50 <= int(number) <= 93 or 201 <= int(number) <= 203)
    )
