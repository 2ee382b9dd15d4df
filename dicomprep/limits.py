"""Bounds on what one file may ask of the machine."""

from dataclasses import dataclass, fields

from dicomprep.checks import whole
from dicomprep.errors import Skip


@dataclass(frozen=True)
class Limits:
    """Bounds on one file. Input past a limit is skipped before it is decoded.

    The defaults lie above what scanners produce.

    Args:
        pixels: The most pixels in one frame.
        frames: The most frames in one file.
        header_bytes: Before the pixel data of one file.
        inflated_bytes: The largest size of one archive member, gzip file or deflated data set.
        nesting: Archives within archives, counting the outermost.
        seconds: The longest time to read and decode one frame.

    Examples:
        >>> dp.ingest("archive/ct", "small/", limits=dp.Limits(pixels=100)).skipped
        Counter({'over-limit': 12})
    """

    pixels: int = 100_000_000
    frames: int = 100_000
    header_bytes: int = 128 << 20
    inflated_bytes: int = 4 << 30
    nesting: int = 3
    seconds: int = 60

    def __post_init__(self) -> None:
        for field in fields(self):
            whole(f"The limit {field.name}", getattr(self, field.name))

    def check(self, name: str, value: int) -> None:
        """Raise `Skip` if `value` is past the limit called `name`."""
        if value > (limit := getattr(self, name)):
            raise Skip(
                "over-limit",
                f"{name} is {value:,}, past the limit of {limit:,}; raise it with --limit {name}=N",
            )
