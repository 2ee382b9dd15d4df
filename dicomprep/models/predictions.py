"""A classifier's scores for some samples: pooled by series, study or patient, and as the lines of a table."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.arrays import Booleans, Int64s, Rows
from dicomprep.batches.groups import Groups
from dicomprep.batches.samplers import Slices
from dicomprep.cache.identity import identity_text, patients
from dicomprep.cache.levels import LEVELS, members_of, parse_level
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError
from dicomprep.glossary import Record
from dicomprep.models.inputs import Inputs
from dicomprep.models.obstacles import Units, shared_columns
from dicomprep.quality.decisions import DecisionRule
from dicomprep.text import write_csv

ScoreArray = NDArray[np.float32]

_OF_AN_IMAGE = ("source", "path", "frame", "patient_id", "study_uid", "series_uid", "sop_uid", "modality", "row")


class Predictions(NamedTuple):
    """The results of a classifier: one for each image, or for each sample or pool of several."""

    inputs: Inputs
    rule: DecisionRule
    owners: Int64s  #: the result of each of the inputs' rows. Results are in the order of their first rows
    repeats: Rows  #: the rows that have a result, but whose slot a later image has taken
    scores: ScoreArray  #: (results, names)
    calls: Booleans  #: (results, names): what is predicted
    units: Units | None  #: what a result is of, unless it is of one image
    is_pooled: bool = False

    @property
    def cache(self) -> Cache:
        return self.inputs.cache

    @property
    def rows(self) -> Rows:
        """The rows that have a result, rising."""
        return self.inputs.rows

    @property
    def members(self) -> list[Rows]:
        """The rows that each result was made of."""
        is_used = ~np.isin(self.rows, self.repeats)
        return members_of(self.owners[is_used], self.rows[is_used])

    def pooled(self, units: Units, reduce: str) -> "Predictions":
        """One result for each of some larger units. Each sample counts once, however many images it has."""
        owners = renumbered(units.numbers[self.rows])
        samples = [np.unique(numbers) for numbers in members_of(owners, self.owners)]
        scores, calls = self.rule.pooled(self.scores, samples, reduce)
        return self._replace(owners=owners, scores=scores, calls=calls, units=units, is_pooled=True)

    def for_each_row(self) -> ScoreArray:
        """The scores of each image that was asked for, or NaN."""
        of_rows = np.full((len(self.cache) + 1, self.scores.shape[1]), np.nan, np.float32)  # the last is for -1
        of_rows[self.rows] = self.scores[self.owners]
        return of_rows[self.inputs.asked]

    def by_name(self) -> dict[str, ScoreArray]:
        """The pooled scores by UID or ID. Where one has unlike modalities, each follows a slash."""
        assert self.units
        column = self.units.columns[-1]
        people = patients(self.cache)
        records = self._of_units()
        firsts = [rows[0] for rows in self.members]
        names = [
            str(people[row] or record[column]) if column == "patient_id" else record[column]
            for row, record in zip(firsts, records, strict=True)
        ]
        times = Counter(names)
        keys = [
            name if times[name] == 1 else f"{name}/{record['modality']}"
            for name, record in zip(names, records, strict=True)
        ]
        shared = [name for name, _ in {(name, people[row]) for name, row in zip(names, firsts, strict=True)}]
        if len(shared) > len(times):
            name = Counter(shared).most_common(1)[0][0]
            raise DicomprepError(f"Can't pool by {self.units.noun}: several patients have the {column} {name!r}.")
        return dict(zip(keys, self.scores, strict=True))

    def prediction(self, number: int) -> str | None:
        """What is predicted for a result: a class, or the findings that reach their thresholds with | between them."""
        rule = self.rule
        called = [name for name, is_called in zip(rule.names, self.calls[number], strict=True) if is_called]
        return "|".join(name for name in called if rule.kind == "classes" or name in rule.thresholds) or None

    def records(self, without: Container[int] = ()) -> list[Record]:
        """A line of the table for each result but some. A file that was dropped as a copy repeats its original's."""
        cache = self.cache
        records = self._of_units() if self.units else cache.columns(*_OF_AN_IMAGE).take(self.rows).to_pylist()
        firsts = self.rows[np.unique(self.owners, return_index=True)[1]]
        copies = defaultdict(list)
        for skip in () if self.units else cache.skipped.to_pylist():
            if skip["duplicate_of"] is not None:
                copies[skip["duplicate_of"]].append({"source": skip["source"], "path": skip["path"]})
        originals = cache.columns("source", "path").take(np.array(list(copies), np.int64)).to_pylist()
        of_files = {tuple(file.values()): found for file, found in zip(originals, copies.values(), strict=True)}
        roots = cache.sources
        lines = []
        for number, (record, row) in enumerate(zip(records, firsts.tolist(), strict=True)):
            if number in without:
                continue
            if not self.is_pooled:
                record["row"] = None if self.inputs.is_temporary else row
                record["identity"] = identity_text(int(cache.identities(row)))
            if self.rule.kind == "classes" or self.rule.thresholds:
                record["prediction"] = self.prediction(number)
            record |= {f"threshold_{name}": least for name, least in self.rule.thresholds.items()}
            scores = zip(self.rule.names, self.scores[number], strict=True)
            record["scores"] = {name: float(str(score)) for name, score in scores}
            if self.units:
                lines.append(record)
                continue
            for file in (record, *of_files.get((record["source"], record["path"]), ())):
                lines.append(record | {"source": roots[file["source"]], "path": file["path"]})
        return lines

    def _of_units(self) -> list[Record]:
        """What names each unit, its modalities and how many images it has."""
        assert self.units
        members = self.members
        columns = self.units.columns if self.is_pooled else dict.fromkeys((*self.units.columns, "path"))
        records = self.cache.columns(*columns).take([rows[0] for rows in members]).to_pylist()
        modalities = np.array(self.cache.columns("modality")[0].fill_null("").to_pylist())
        return [
            record | {"modality": ",".join(np.unique(modalities[rows])).upper() or None, "images": len(rows)}
            for record, rows in zip(records, members, strict=True)
        ]


def renumbered(numbers: Int64s) -> Int64s:
    """The same division, numbered from 0 in the order in which each number first comes."""
    _, firsts, places = np.unique(numbers, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[places]


def columns_of_table(rule: DecisionRule, sample: Slices | Groups | None, pool: str | None) -> list[str]:
    """The columns that `Predictions.records` has, for a table without any line. `sample` is None for single images."""
    if pool:
        first = [*LEVELS[parse_level(pool)], "modality", "images"]
    elif sample:
        shared = shared_columns(sample.columns) if isinstance(sample, Groups) else LEVELS["series"]
        first = list(dict.fromkeys([*shared, "path", "modality", "images", "row", "identity"]))
    else:
        first = [*_OF_AN_IMAGE, "identity"]
    predicted = ["prediction"] * bool(rule.kind == "classes" or rule.thresholds)
    return first + predicted + [f"threshold_{name}" for name in rule.thresholds]


def name_model(checkpoint: Path) -> Record:
    """The columns that identify the model behind some scores. A file name isn't enough, since files are overwritten."""
    with checkpoint.expanduser().open("rb") as file:
        return {"model": checkpoint.name, "model_sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def write_records(file: IO[str], records: list[Record], as_json: bool, header: Sequence[str] = ()) -> None:
    """Write the lines of a table as JSON; or as CSV, with a column for each of any `scores`, or else `header` alone."""
    if as_json:
        file.write("[\n" + ",\n".join(json.dumps(record, default=str) for record in records) + "\n]\n")
        return
    if not records:
        write_csv(file, header, [])
        return
    names = [name for name in records[0] if name != "scores"]
    header = names + [f"score_{name}" for name in records[0].get("scores", ())]
    write_csv(file, header, ([*map(record.get, names), *record.get("scores", {}).values()] for record in records))
