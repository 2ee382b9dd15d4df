"""The account of what a prediction has left out, and why."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from dicomprep.errors import DicomprepError
from dicomprep.text import commonest, printable

Note = Callable[[str], None]
FILTERED = "by the filters"
NOT_FINITE = "without a finite output"
_NAMED_IN_A_WARNING = 5


class Omission(NamedTuple):
    """A file or a sample that got no prediction."""

    name: str  #: a path, or such as "the series 1.2.3"
    reason: str  #: a few words, by which omissions are counted
    detail: str = ""  #: in place of the reason, where it is named
    unit: str = "image"  #: what it is counted in
    number: int = 1
    is_failure: bool = False  #: it should have got a prediction

    def __str__(self) -> str:
        return printable(f"{self.name}: {(self.detail or self.reason).splitlines()[0].rstrip('.')}.")


class LeftOut:
    """What a prediction has left out. Images that the user's own filters drop are only counted.

    Attributes:
        omissions: All others.
        purpose: Says what the model is for, once an image has turned out to be something else.
    """

    def __init__(self) -> None:
        self.omissions: list[Omission] = []
        self.filtered = 0
        self.purpose = ""

    @property
    def failures(self) -> list[Omission]:
        return [omission for omission in self.omissions if omission.is_failure]

    @property
    def has_faulty_outputs(self) -> bool:
        """Whether the network itself has failed on anything."""
        return any(omission.reason == NOT_FINITE for omission in self.omissions)

    def __str__(self) -> str:
        """The counts, such as "Left out 3 images: US (2), truncated (1)."."""
        units = {"image": Counter({FILTERED: self.filtered})} if self.filtered else {}
        for omission in self.omissions:
            units.setdefault(omission.unit, Counter())[omission.reason] += omission.number
        sentences = [
            f"Left out {_counted(reasons.total(), unit)}: {commonest(reasons)}." for unit, reasons in units.items()
        ]
        if self.purpose:
            sentences.append(self.purpose)
        return printable(" ".join(sentences))

    def remarks(self) -> list[str]:
        """The counts, and the first few omissions. Failures come first."""
        named = sorted(self.omissions, key=lambda omission: not omission.is_failure)
        return [str(self), *map(str, named[:_NAMED_IN_A_WARNING])] if named else []

    def in_short(self) -> str:
        """The same as one text, for a warning or an error."""
        rest = ["Pass note=print to have all named."] if len(self.omissions) > _NAMED_IN_A_WARNING else []
        return " ".join([*(self.remarks() or [str(self)]), *rest]).strip()

    def tell(self, note: Note | None, consequence: str = "") -> None:
        """Tell `note` of each omission, the failures last, and then the counts. Without one, warn of them in short."""
        if note is None:
            if self.omissions:
                warnings.warn(f"{self.in_short()} {consequence}".strip(), stacklevel=3)
            return
        for omission in sorted(self.omissions, key=lambda omission: omission.is_failure):
            note(f"Skipped {omission}")
        if self.omissions or self.filtered:
            note(str(self))

    def check_strict(self) -> None:
        """Raise if anything has failed."""
        if failures := self.failures:
            raise DicomprepError(f"{_counted(len(failures), 'input')} failed, the first {failures[0]}")


def _counted(number: int, unit: str) -> str:
    plural = {"study": "studies", "series": "series"}.get(unit, f"{unit}s")
    return f"{number:,} {unit if number == 1 else plural}"
