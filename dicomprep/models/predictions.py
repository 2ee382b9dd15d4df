"""Scores as a table, for a cache or for files that are ingested on the way."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.conditions import Texts, Where
from dicomprep.cache.identity import identity_text
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError
from dicomprep.glossary import Record
from dicomprep.models import inputs
from dicomprep.models.classifier import Classifier, ScoreArray
from dicomprep.pipeline.selection import Selection
from dicomprep.text import write_csv

_COLUMNS = ("path", "frame", "patient_id", "study_uid", "series_uid", "sop_uid", "modality", "row")


class Scored(NamedTuple):
    """The scores of one frame, or of several that were pooled."""

    rows: NDArray[np.int64]
    values: ScoreArray


def name_model(checkpoint: Path) -> Record:
    """The columns that identify the model behind some scores. A file name isn't enough, since files are overwritten."""
    with checkpoint.expanduser().open("rb") as file:
        return {"model": checkpoint.name, "model_sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def predict(
    classifier: Classifier,
    sources: Cache | Sequence[str],
    batch_size: int,
    note: Callable[[str], None],
    pool: str | None = None,
    reduce: str = "mean",
    modality: Texts = (),
    where: Where = (),
    report: Callable[[Cache, list[Scored]], None] | None = None,
    **options: Any,
) -> list[Record]:
    """Score a cache or files. `note` hears what is left out, and `report` the scores. `options` go to `ingest`."""
    if pool:  # a wrong word is told before a long ingest
        inputs.columns_of(pool)
        inputs.reduction(reduce)
    with inputs.opened(sources, classifier.recipe, modality=modality, where=where, **options) as (cache, ingested):
        classifier.check_cache(cache)
        selection = Selection() if ingested else Selection.parse(modality=modality, where=where)
        chosen, left_out = inputs.choose(cache, cache.rows, classifier.modalities, selection)
        for skip in cache.skipped.to_pylist() if ingested else ():
            if skip["reason"] == "filtered":
                left_out[inputs.FILTERED] += 1
            elif skip["reason"] not in ("duplicate", "litter"):
                note(f"Skipped {skip['path']}: {skip['detail']}")
        if left_out:
            note(inputs.describe_left_out(left_out, classifier.modalities))
        rows = cache.rows[chosen]
        if not rows.size:
            raise DicomprepError("The sources hold no image to predict on.")
        scores = classifier.predict(cache, rows, batch_size)
        if pool:
            groups = inputs.groups_of(cache, rows, pool).values()
            results = [Scored(rows[places], inputs.reduction(reduce)(scores[places], axis=0)) for places in groups]
        else:
            results = list(map(Scored, rows[:, None], scores))
        if report:
            report(cache, results)
        if pool:
            return _pooled(classifier, cache, results, pool)
        records = _records(classifier, cache, rows, scores)
        return [record | {"row": None} for record in records] if ingested else records


def _pooled(classifier: Classifier, cache: Cache, results: list[Scored], pool: str) -> list[Record]:
    """A record for each modality of each series, study or patient."""
    index = cache.columns(*inputs.columns_of(pool)).take([rows[0] for rows, _ in results]).to_pylist()
    modalities = np.array(inputs.modalities_of(cache, np.arange(len(cache))))
    records = []
    for record, (rows, values) in zip(index, results, strict=True):
        pooled = {"modality": ",".join(np.unique(modalities[rows])) or None, "images": len(rows)}
        records.append(record | pooled | _scored(classifier, values))
    return records


def _scored(classifier: Classifier, values: ScoreArray) -> Record:
    record: Record = {"prediction": classifier.names[values.argmax()]} if classifier.kind == "classes" else {}
    return record | {"scores": {name: float(str(value)) for name, value in zip(classifier.names, values, strict=True)}}


def _records(classifier: Classifier, cache: Cache, rows: NDArray[np.int64], scores: ScoreArray) -> list[Record]:
    """A record for each frame. A dropped copy gets the row and the scores of the image that was kept."""
    index = cache.columns("source", *_COLUMNS).to_pylist()
    copies = defaultdict(list)
    roots = cache.sources
    for skip in cache.skipped.to_pylist():
        if (row := skip["duplicate_of"]) is not None:
            copy = {"source": roots[skip["source"]], "path": skip["path"]}
            copies[index[row]["source"], index[row]["path"]].append(copy)
    records = []
    for row, values in zip(rows.tolist(), scores, strict=True):
        record = {"source": roots[index[row]["source"]]} | {name: index[row][name] for name in _COLUMNS}
        record["identity"] = identity_text(int(cache.identities(row)))
        record |= _scored(classifier, values)
        records.append(record)
        records += [record | copy for copy in copies.get((index[row]["source"], record["path"]), ())]
    return records


def write_records(file: IO[str], records: list[Record], as_json: bool) -> None:
    if as_json:
        file.write("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n")
        return
    names = [name for name in records[0] if name != "scores"]
    header = names + [f"score_{name}" for name in records[0].get("scores", ())]
    write_csv(file, header, ([*map(record.get, names), *record.get("scores", {}).values()] for record in records))
