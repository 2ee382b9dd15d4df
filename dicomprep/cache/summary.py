"""What is in a cache, counted."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dicomprep.cache.identity import patients
from dicomprep.cache.manifest import VERSION
from dicomprep.cache.reader import Cache
from dicomprep.glossary import FLAGS, REASONS
from dicomprep.recipe import Recipe
from dicomprep.text import byte_size, commonest, count, printable, tally_lines


@dataclass(frozen=True)
class Summary:
    path: str
    rows: int
    bytes: int
    recipe: Recipe
    sources: list[str]
    patients: int
    studies: int
    series: int
    modalities: dict[str, int]
    source_sizes: dict[str, int]
    window_rules: dict[str, int]
    flags: dict[str, int]
    skipped: dict[str, int]

    @classmethod
    def of(cls, cache: Cache) -> "Summary":
        ids = ("study_uid", "series_uid")
        index = cache.columns(*ids, "modality", "window_rule", "flags", "source_height", "source_width")
        in_broken_stacks = sum(len(stack) for stack in cache.stack_index.stacks if stack.holes)
        studies, series = (pc.count_distinct(index[name]).as_py() for name in ids)
        return cls(
            str(cache.path),
            len(cache),
            sum(file.stat().st_size for file in cache.path.iterdir() if file.suffix in (".npy", ".parquet", ".json")),
            cache.recipe,
            cache.sources,
            len(set(patients(cache)) - {None}),
            studies,
            series,
            modalities=tally(index["modality"]),
            source_sizes=source_sizes(index),
            window_rules=tally(index["window_rule"]),
            flags=tally(pc.list_flatten(index["flags"])) | ({"gap": in_broken_stacks} if in_broken_stacks else {}),
            skipped=tally(cache.skipped["reason"]),
        )

    def to_dict(self) -> dict[str, Any]:
        planes = {"shape": self.recipe.shape, "dtype": self.recipe.dtype}
        return vars(self) | planes | {"recipe": self.recipe.to_dict(), "format_version": VERSION}

    def __str__(self) -> str:
        planes = "{} x {} {}".format(*self.recipe.shape, self.recipe.dtype)
        lines = [
            f"{self.path}: {count(self.rows, 'row')} of {planes}, {byte_size(self.bytes)}",
            f"Recipe:       {repr(self.recipe).removeprefix('Recipe(')[:-1]}",
            f"Sources:      {', '.join(self.sources[:3])}{', ...' * (len(self.sources) > 3)}",
            f"Patients:     {self.patients:,}   Studies: {self.studies:,}   Series: {self.series:,}",
            f"Modalities:   {commonest(self.modalities)}",
            f"Source sizes: {commonest(self.source_sizes, 4)}",
            f"Windows:      {commonest(self.window_rules)}",
            *tally_lines("Skipped files", self.skipped, REASONS),
            *tally_lines("Flagged images", self.flags, FLAGS),
        ]
        return "\n".join(map(printable, lines))


def source_sizes(index: pa.Table) -> dict[str, int]:
    """How often each height and width of a frame occurs, the commonest first."""
    sides = (index[name].cast(pa.string()) for name in ("source_height", "source_width"))
    return tally(pc.binary_join_element_wise(*sides, " x "))


def tally(column: pa.ChunkedArray) -> dict[str, int]:
    """How often each value occurs, the commonest first."""
    pairs = column.fill_null("unknown").value_counts().to_pylist()
    return {pair["values"]: pair["counts"] for pair in sorted(pairs, key=lambda p: (-p["counts"], p["values"]))}
