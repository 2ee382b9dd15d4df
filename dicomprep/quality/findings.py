"""`dp.audit`: finding duplicate, inverted, rotated and outlying images in a cache, each with its evidence."""

import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from dicomprep.arrays import Floats32, Rows
from dicomprep.cache.identity import identity_text, patients
from dicomprep.cache.parquet import has_flag, integers
from dicomprep.cache.reader import Cache, up_to_date
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.pipeline.progress import Progress
from dicomprep.quality import copies
from dicomprep.quality.image_groups import ImageGroups
from dicomprep.quality.oddities import SMALLEST_GROUP, find_oddities
from dicomprep.quality.thumbnails import Thumbnails
from dicomprep.splits import stored_parts
from dicomprep.text import commonest, count, printable, tally_lines, write_table

#: The rows of each part, or the file of a stored split.
Split = Sequence[ArrayLike] | PathLike
FINDINGS = {
    "copy": "the very same pixels as an earlier row",
    "near-copy": "an earlier row's image, but cropped, resized, windowed or compressed",
    "inverted": "a negative, compared with similar images",
    "turned": "on its side or upside down, compared with similar images",
    "outlier": "unlike all others of its modality, body part and view",
}
_SIDE = 16  # of the thumbnails that all rows have at once


class Finding(NamedTuple):
    """One problem that the audit found in one row."""

    row: int
    finding: str
    other: int | None  #: the partner of a copy
    score: float
    beside: int  #: the row to show as evidence: that partner, or a typical image
    why: str
    crosses: bool = False  #: whether the two rows lie in different parts of the split


@dataclass
class Audit:
    """The result of an audit. Its findings are sorted by kind, the most serious first, and then by score."""

    rows: int
    findings: list[Finding] = field(default_factory=list)
    unjudged: dict[str, int] = field(default_factory=dict)  #: the groups that are too small, with their sizes
    has_split: bool = False

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(finding.finding for finding in self.findings))

    @property
    def caveat(self) -> str:
        """A sentence that names the groups too small to be judged, or "" if there are none."""
        if not self.unjudged:
            return ""
        return printable(
            f"{count(sum(self.unjudged.values()), 'image')} could only be checked for copies, since fewer than "
            f"{SMALLEST_GROUP} have their modality, body part and view: {commonest(self.unjudged)}."
        )

    def table(self) -> pa.Table:
        types = {"row": pa.int64(), "finding": pa.string(), "other": pa.int64(), "score": pa.float64()}
        types |= {"crosses": pa.bool_()} if self.has_split else {}
        return pa.Table.from_pylist([finding._asdict() for finding in self.findings], pa.schema(types))

    def write_csv(self, path: Path, cache: Cache) -> None:
        """Write the findings as CSV, with each row's path, evidence and identity.

        The identity lets another cache refuse the table.
        """
        table = self.table()
        rows = np.array([finding.row for finding in self.findings], np.int64)
        more = {
            "path": cache.columns("path")[0].take(rows).to_pylist(),
            "why": [finding.why for finding in self.findings],
            "identity": list(map(identity_text, cache.identities(rows).tolist())),
        }
        columns = table.to_pydict() | more
        write_table(path, list(columns), zip(*columns.values(), strict=True))

    def __str__(self) -> str:
        marked = len({finding.row for finding in self.findings})
        lines = [f"Audited {count(self.rows, 'image')}, and marked {marked:,}."]
        lines += tally_lines("Findings", self.counts, FINDINGS)
        if self.has_split:
            crossing = [f"rows {finding.other} and {finding.row}" for finding in self.findings if finding.crosses]
            listed = ": " + "; ".join(crossing[:10]) + "; ..." * (len(crossing) > 10) if crossing else "."
            lines += ["", f"{count(len(crossing), 'pair')} across the split{listed}"]
        return "\n".join(lines + ["", self.caveat] * bool(self.unjudged))


def audit(
    cache: Cache | PathLike, rows: ArrayLike | None = None, *, split: Split | None = None, progress: bool = True
) -> pa.Table:
    """Find copies, near-copies, and inverted, turned and outlying images. This changes nothing.

    An image is compared with those of its modality, body part and view. A warning names the groups that are too small.

    Args:
        cache: A `Cache` or its folder.
        rows: The rows to audit; by default all that have pixels.
        split: What `dp.split` returned, or its file. The table then has a column `crosses`, which is true for a pair
            that lies in two parts.
        progress: Show progress on standard error.

    Returns:
        A table of the `row`, the `finding`, for a copy the `other` row, which is the earlier, and a `score` that is
        higher for a surer finding of its kind.

    Examples:
        >>> findings = dp.audit(cache)
        >>> findings.column_names, set(findings["finding"].to_pylist())  # the sample chests are all one drawing
        (['row', 'finding', 'other', 'score'], {'near-copy'})
    """
    result = examine(up_to_date(cache), rows, split, progress)
    if result.unjudged:
        warnings.warn(result.caveat, stacklevel=2)
    return result.table()


def examine(cache: Cache, rows: ArrayLike | None = None, split: Split | None = None, shown: bool = False) -> Audit:
    """Audit some rows, and return the full result. `shown` turns the progress display on."""
    given = cache.rows if rows is None else np.unique(cache.check_rows(rows))
    parts = None if split is None else parts_of(cache, split)
    flags = cache.columns("flags")[0]
    audited = given[~(has_flag(flags, "blank") | has_flag(flags, "segmentation"))[given]]
    result = Audit(len(given), has_split=split is not None)
    if not audited.size:
        return result
    groups = ImageGroups(cache, audited)
    thumbnails = Thumbnails(cache)
    with closing(Progress(shown, "images")) as progress:
        small = np.empty((len(audited), _SIDE, _SIDE), np.float32)
        progress.start("Shrinking", len(audited))
        for chunk, made in thumbnails.in_chunks(lambda chunk: thumbnails.of(audited[chunk], _SIDE), len(audited)):
            small[chunk] = made
            progress.advance(len(made), len(made))
        checksums = integers(cache.columns("checksum")[0])[audited]
        distinct = np.sort(np.unique(checksums, return_index=True)[1])
        pairs = {
            "copy": copies.exact_copies(checksums, groups),
            "near-copy": copies.near_copies(small, distinct, audited, groups, thumbnails, progress),
        }
        result.findings += _of_pairs(cache, audited, pairs, parts)
        _add_oddities(result, audited, small, groups, progress)
    kinds = list(FINDINGS)
    result.findings.sort(
        key=lambda finding: (kinds.index(finding.finding), not finding.crosses, -finding.score, finding.row)
    )
    return result


def parts_of(cache: Cache, split: Split) -> Rows:
    """The number of the split's part that each row of the cache is in, or -1."""
    if not isinstance(split, Sequence) or isinstance(split, str):
        return stored_parts(cache, split)
    parts = np.full(len(cache), -1)
    for part, rows in enumerate(split):
        checked = cache.check_rows(rows)
        if checked.ndim != 1 or (parts[checked] >= 0).any():
            raise SettingError("split must be the rows of each part, as dp.split gives them, with no row in two.")
        parts[checked] = part
    return parts


def _of_pairs(cache: Cache, rows: Rows, pairs: dict[str, list[copies.CopyPair]], parts: Rows | None) -> list[Finding]:
    people = patients(cache) if any(pairs.values()) else []
    findings = []
    for kind, found in pairs.items():
        for later, earlier, score in found:
            row, other = int(rows[later]), int(rows[earlier])
            why = f"It has the very same pixels as row {other}"
            if kind != "copy":
                why = f"Once they are aligned, its fine detail correlates at {score:.2f} with that of row {other}"
            if people[row] and people[other]:
                why += ", which is of the same patient" if people[row] == people[other] else ", of another patient"
            crosses = parts is not None and parts[row] != parts[other] and min(parts[row], parts[other]) >= 0
            why += "." + " They are on different sides of the split." * bool(crosses)
            findings.append(Finding(row, kind, other, round(score, 4), other, why, bool(crosses)))
    return findings


def _add_oddities(result: Audit, rows: Rows, small: Floats32, groups: ImageGroups, progress: Progress) -> None:
    ranks = np.argsort(groups.order)
    progress.start("Comparing", len(rows))
    for name, places in groups.comparison_groups().items():
        if len(places) < SMALLEST_GROUP:
            result.unjudged[name] = len(places)
        else:
            places = places[np.argsort(ranks[places])]
            for place, kind, score, typical, why in find_oddities(small[places], groups.series[places], name):
                row, beside = rows[places[[place, typical]]].tolist()
                result.findings.append(Finding(row, kind, None, round(float(score), 4), beside, why))
        progress.advance(len(places), len(places))
