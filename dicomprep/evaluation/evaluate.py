"""`dp.evaluate`: the figures of a classifier or a segmenter on labelled rows, in all and in subgroups."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from dicomprep.arrays import Int64s, Rows
from dicomprep.cache import identity
from dicomprep.cache.reader import Cache, up_to_date
from dicomprep.checks import whole
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.evaluation.scored_cases import CaseSettings, ScoredCases, Threshold, cases_of_classifier, cases_of_scores
from dicomprep.evaluation.segmented_cases import SegmentedCases, cases_of_masks
from dicomprep.glossary import Record
from dicomprep.labels.base import select_rows
from dicomprep.labels.labels import Labels
from dicomprep.labels.masks.storage import LabelMap, Masks
from dicomprep.quality.decisions import check_name
from dicomprep.quality.figures import with_intervals
from dicomprep.quality.scores import check_labels
from dicomprep.quality.subgroups import Attributes, rank_of_value, subgroups_by
from dicomprep.text import count, printable

SCHEMA = pa.schema(
    dict.fromkeys(("group", "name", "metric"), pa.string())
    | dict.fromkeys(("value", "low", "high"), pa.float64())
    | dict.fromkeys(("cases", "positives", "patients"), pa.int64())
    | {"threshold": pa.float64(), "note": pa.string()}
)


class Evaluation(NamedTuple):
    """The table of `evaluate`, and what its page shows besides."""

    cache: Cache
    cases: ScoredCases | SegmentedCases
    table: pa.Table
    remarks: list[str]  #: on what was left out

    def main_records(self) -> list[Record]:
        """The records of the table. Of two classes, the negative one is left out, since it mirrors the other."""
        records = self.table.to_pylist()
        rule = self.cases.rule if isinstance(self.cases, ScoredCases) else None
        finding = rule.finding if rule and rule.kind == "classes" and len(rule.names) == 2 else None
        return [record for record in records if finding in (None, record["name"])]

    def as_json(self) -> str:
        return json.dumps(self.table.to_pylist(), indent=1)

    def __str__(self) -> str:
        """The figures of all cases together."""
        lines = []
        overall = (record for record in self.main_records() if record["group"] == "all")
        for name, (first, *others) in ((name, list(records)) for name, records in groupby(overall, itemgetter("name"))):
            counts = [count(first["cases"], "case"), f"each one {self.cases.noun}", count(first["patients"], "patient")]
            counts += [] if first["positives"] is None else [f"{first['positives']:,} positive"]
            counts += [] if first["threshold"] is None else [f"threshold {first['threshold']:.4g}"]
            lines += ["", printable(f"{name}: {', '.join(counts)}")]
            for record in (first, *others):
                value = "-" if record["value"] is None else f"{record['value']:.3f}"
                interval = "" if record["low"] is None else f"{record['low']:.3f} to {record['high']:.3f}"
                lines.append(f"  {record['metric']:<18}{value:>8}   {interval:<18}{record['note'] or ''}".rstrip())
        return "\n".join(lines)


def evaluate(
    cache: Cache | PathLike,
    scores: Any,
    labels: Labels | Masks | LabelMap,
    rows: ArrayLike | None = None,
    *,
    by: Attributes | None = None,
    threshold: Threshold | None = None,
    positive: str | None = None,
    pool: str | None = None,
    reduce: str = "mean",
    patients: ArrayLike | None = None,
    seed: int = 0,
    page: PathLike | None = None,
    **options: Any,
) -> pa.Table:
    """Give a model's figures with their 95% intervals, in all and in subgroups.

    Args:
        cache: A `Cache` or its folder.
        scores: A `Classifier` or a `Segmenter`, which is then run, and judged by its own samples and thresholds. Or
            probabilities as (rows, names), such as `predict(cache, rows)` gives; or a table that `dicomprep predict`
            wrote. For masks, also what `Segmenter.predict` yields, or masks from `join_masks`.
        labels: The truth, from `join_labels` or `join_masks`.
        rows: The test rows; by default all that have a label.
        by: Index columns whose values make the subgroups; or a dict of names with a value for each row of the cache.
            By default the view, sex, age and scanner.
        threshold: The lowest score that counts as positive; or a dict of those by name. By default the model's own, or
            else the highest class counts, and a finding from 0.5.
        positive: The one class or finding to give figures for.
        pool: "series", "study" or "patient", to count each of those as one case.
        reduce: How their scores are pooled: "mean" or "max". Under "max", a pool is positive if any of its images is.
        patients: For files without a Patient ID: a name for each row of the cache. Otherwise each study or file of
            those counts as a patient.
        seed: Fixes the resamples.
        page: Also write a `.html` page, with the curves and the worst errors.
        **options: For a model's `predict`, such as `tta=True`.

    Returns:
        A record for each `group` ("all", "sex=F"), `name` and `metric`, with its `value`, and the interval from `low`
        to `high`. It has the numbers of `cases`, `positives` and `patients`, any `threshold`, and a `note` where the
        cases are too few. docs/validating.md explains each metric.

    Examples:
        >>> labels = dp.join_labels(cache, "archive/labels.csv", "finding")
        >>> scores = [[0.8, 0.2] if label == 0 else [0.3, 0.7] for label in labels]
        >>> dp.evaluate(cache, scores, labels).select(["group", "name", "metric", "value"]).to_pylist()[0]
        {'group': 'all', 'name': 'mass', 'metric': 'auc', 'value': 1.0}
    """
    settings: dict[str, Any] = {"by": by, "threshold": threshold, "positive": positive, "pool": pool, "reduce": reduce}
    if page is not None:
        from dicomprep.preview.evaluation_page import check_page_path, write_evaluation_page

        page = check_page_path(page)
    found = run_evaluation(cache, scores, labels, rows, patients=patients, seed=seed, **settings, **options)
    if found.remarks:
        warnings.warn(" ".join(found.remarks), stacklevel=2)
    if page is not None:
        whose = "all labelled rows" if rows is None else count(np.size(rows), "chosen row")
        write_evaluation_page(page, found, f"{whose.capitalize()} of {os.path.basename(found.cache.path)}.")
    return found.table


def run_evaluation(
    cache: Cache | PathLike,
    scores: Any,
    labels: Labels | Masks | LabelMap,
    rows: ArrayLike | None,
    *,
    by: Attributes | None = None,
    threshold: Threshold | None = None,
    positive: str | None = None,
    pool: str | None = None,
    reduce: str = "mean",
    patients: ArrayLike | None = None,
    seed: int = 0,
    **options: Any,
) -> Evaluation:
    """The whole result of `evaluate`."""
    cache = up_to_date(cache)
    whole("seed", seed, 0)
    is_model = hasattr(scores, "predict")
    if options and not is_model:
        raise SettingError(f"{min(options)} is for a model that is run. These are its results already.")
    remarks: list[str] = []
    cases: ScoredCases | SegmentedCases
    is_segmented = isinstance(labels, Masks | LabelMap)
    chosen = select_rows(cache, rows, [labels]) if is_segmented else check_labels(cache, labels, rows)
    subgroups = subgroups_by(cache, chosen, by)  # a wrong column is told before a long run
    people = _patient_numbers(cache, chosen, patients)
    if isinstance(labels, Masks | LabelMap):
        if pool or (threshold is not None and not is_model):
            raise SettingError("Masks are judged stack by stack as they are, so they take no pool and no threshold.")
        masks = labels if isinstance(labels, Masks) else labels.masks
        cases = cases_of_masks(cache, scores, masks, chosen, remarks, options | {"threshold": threshold})
    else:
        settings = CaseSettings(threshold, positive, pool, reduce)
        if is_model:
            cases = cases_of_classifier(cache, scores, labels, chosen, settings, remarks, options)
        else:
            cases = cases_of_scores(cache, scores, labels, rows, settings, remarks)
    names = cases.names if positive is None else [check_name(positive, cases.names)]
    records = _records(cases, names, _groups(cases.members, subgroups), people, seed)
    return Evaluation(cache, cases, pa.Table.from_pylist(list(records), SCHEMA), remarks)


def _patient_numbers(cache: Cache, rows: Rows, given: ArrayLike | None) -> Int64s:
    """For each row of the cache that is among some, a number that its patient's rows share."""
    if given is not None and np.shape(given) != (len(cache),):
        raise SettingError(f"patients must have a name for each of the cache's {len(cache)} rows.")
    names: Sequence[Any] = identity.patients(cache) if given is None else np.asarray(given, object).tolist()
    others = zip(*cache.columns("study_uid", "source", "path").take(rows).to_pydict().values(), strict=True)
    numbers: dict[object, int] = {}
    found = np.full(len(cache), -1)
    for row, (study, *file) in zip(rows.tolist(), others, strict=True):
        key = (study or tuple(file),) if names[row] is None else names[row]
        found[row] = numbers.setdefault(key, len(numbers))
    return found


def _groups(members: list[Rows], subgroups: dict[str, NDArray[np.str_]]) -> Iterator[tuple[str, Int64s]]:
    """The name and the cases of each group. A case whose images differ in an attribute is "mixed" in it."""
    yield "all", np.arange(len(members))
    rows = np.concatenate(members)
    starts = np.cumsum([0, *map(len, members[:-1])])
    for attribute, of_rows in subgroups.items():
        values, codes = np.unique(of_rows[rows], return_inverse=True)
        lowest, highest = (extreme.reduceat(codes, starts) for extreme in (np.minimum, np.maximum))
        of_cases = np.where(lowest == highest, values[lowest], "mixed")
        for value in sorted(np.unique(of_cases).tolist(), key=rank_of_value):
            yield f"{attribute}={value}", np.flatnonzero(of_cases == value)


def _records(
    cases: ScoredCases | SegmentedCases,
    names: Sequence[str],
    groups: Iterable[tuple[str, Int64s]],
    people: Int64s,
    seed: int,
) -> Iterator[Record]:
    of_cases = people[[rows[0] for rows in cases.members]]
    for group, chosen in groups:
        headcount, patients = np.unique(of_cases[chosen], return_inverse=True)
        found = {name: cases.figures(cases.names.index(name), chosen, patients, len(headcount)) for name in names}
        known = {name: pair for name, pair in found.items() if pair}
        intervals = with_intervals([figures for figures, _ in known.values()], len(headcount), seed)
        for (name, (_, shared)), figures in zip(known.items(), intervals, strict=True):
            for figure in figures:
                notes = [figure.note, figure.metric != "dice" and shared.get("note")]
                note = "; ".join(note for note in notes if note) or None
                yield {"group": group, "name": name} | shared | figure._asdict() | {"note": note}
