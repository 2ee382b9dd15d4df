"""What an ingest did, for people and for programs."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from dicomprep.cache.conditions import say_unmatched
from dicomprep.glossary import DELETED, FAILURES, FLAGS, REASONS
from dicomprep.text import byte_size, commonest, count, printable, tally_lines

if TYPE_CHECKING:
    import pyarrow as pa

MOST_FAILURES = 10  #: that a report names


class Failure(NamedTuple):
    """A file that should have given planes, and why it didn't."""

    path: str
    reason: str
    detail: str


@dataclass
class Report:
    """What an ingest did. `print(report)` gives the summary.

    Attributes:
        cache: The cache's folder.
        dry_run: Whether the counts are only a forecast.
        images: Planes that this run added or renewed.
        rows: How many rows the cache has now, erased ones included.
        files: Files that gave those planes.
        unchanged: Files and whole archives that were cached already.
        changed: Files whose rows got other pixels, or lost theirs.
        skipped: Files, by reason.
        flags: This run's planes, by flag.
        modalities: This run's planes, by modality.
        source_sizes: This run's planes, by their frames' height and width.
        failures: The first few files that failed; `cache.skipped` has all.
        bytes_in: The size of the files that were read.
        bytes_out: The size of the planes that were written.
        seconds: The run's duration.
        advice: Sentences on what to do next.
        reused: Files whose names held another patient before. Their old rows are stale, and they have new ones.
        in_colour: This run's planes that were reduced from colour to luma.
        unmatched: For each test with a list of values, such as "PatientID=@ids.txt", those that matched nothing.

    Examples:
        >>> report = dp.ingest("archive/", "all/")
        >>> report.images, report.skipped, report.failed
        (28, Counter({'not-dicom': 1}), 0)
    """

    cache: str
    dry_run: bool = False
    images: int = 0
    rows: int = 0
    files: int = 0
    unchanged: int = 0
    changed: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    flags: Counter[str] = field(default_factory=Counter)
    modalities: Counter[str] = field(default_factory=Counter)
    source_sizes: Counter[str] = field(default_factory=Counter)
    failures: list[Failure] = field(default_factory=list)
    bytes_in: int = 0
    bytes_out: int = 0
    seconds: float = 0.0
    advice: list[str] = field(default_factory=list)
    reused: int = 0
    in_colour: int = 0
    unmatched: dict[str, list[str]] = field(default_factory=dict)

    @property
    def failed(self) -> int:
        """The files that should have given planes and didn't."""
        return sum(number for reason, number in self.skipped.items() if reason in FAILURES)

    @property
    def found_images(self) -> bool:
        """Whether the sources hold any image that is in the cache now."""
        return bool(self.rows and (self.files or self.unchanged or self.skipped["duplicate"] or self.skipped[DELETED]))

    def count_planes(self, index: "pa.Table") -> None:
        """Count the planes of some index records."""
        import pyarrow.compute as pc

        from dicomprep.cache.summary import source_sizes, tally

        self.images += len(index)
        self.modalities.update(tally(index["modality"]))
        self.source_sizes.update(source_sizes(index))
        self.flags.update(tally(pc.list_flatten(index["flags"])))
        self.in_colour += tally(index["window_rule"]).get("colour", 0)

    def to_dict(self) -> dict[str, object]:
        """The report as JSON can hold it."""
        return vars(self) | {"failed": self.failed, "failures": [f._asdict() for f in self.failures]}

    def __str__(self) -> str:
        what = f"{count(self.images, 'image')} from {count(self.files, 'file')}"
        sizes = f"{byte_size(self.bytes_in)} in, {byte_size(self.bytes_out)} out"
        if self.dry_run:
            lines = [f"Would cache up to {what}: {sizes}. Nothing was written."]
        else:
            lines = [
                f"Cached {what} in {self.seconds:.1f} s: {sizes}.",
                f"{self.cache} holds {count(self.rows, 'row')}.",
            ]
        if self.unchanged or self.changed:
            lines.append(f"Of the files cached before, {self.unchanged:,} had not changed and {self.changed:,} had.")
        if deleted := self.skipped[DELETED]:
            lines.append(
                f"{count(deleted, 'file')} of those {'was' if deleted == 1 else 'were'} deleted from the PACS."
            )
        if self.reused:
            lines.append(
                f"{count(self.reused, 'file')} of those now {'holds' if self.reused == 1 else 'hold'} another patient."
            )
        if self.images:
            lines += [f"Modalities:   {commonest(self.modalities)}", f"Source sizes: {commonest(self.source_sizes, 4)}"]
        if self.in_colour:
            lines.append(
                f"Colour:       reduced to luma in {count(self.in_colour, 'image')}; a cache holds one channel"
            )
        lines += tally_lines("Skipped files", self.skipped, REASONS) + tally_lines("Flagged images", self.flags, FLAGS)
        if self.failures:
            lines += ["", "Failed files:", *(f"  {f.path}: {f.detail}" for f in self.failures)]
            if self.failed > len(self.failures):
                lines.append(f"  and {self.failed - len(self.failures):,} more; `dicomprep info --skipped` lists all")
        for test, values in self.unmatched.items():
            lines += ["", say_unmatched(test, values)]
        if self.advice:
            lines += ["", *self.advice]
        return "\n".join(map(printable, lines))
