"""Scores as a table, for a cache or for files that are ingested on the way."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from dicomprep.cache import manifest
from dicomprep.cache.reader import Cache
from dicomprep.cache.records import Record
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.models import pooling
from dicomprep.models.classifier import Classifier, Scores
from dicomprep.pipeline.ingest import ingest
from dicomprep.text import write_csv

_COLUMNS = ("path", "frame", "patient_id", "study_uid", "series_uid", "sop_uid")


def predict(
    classifier: Classifier,
    sources: Sequence[str],
    batch_size: int,
    on_skip: Callable[[Record], None],
    pool: str | None = None,
    reduce: str = "mean",
    **options: Any,
) -> list[Record]:
    """Score a cache, or files. Those take the very way of a training cache, so stacks and ranges come out the same."""
    if pool:  # a wrong word is told before a long ingest
        pooling.columns_of(pool)
        pooling.reduction(reduce)

    def score(cache: Cache) -> list[Record]:
        return _pooled(classifier, cache, batch_size, pool, reduce) if pool else _records(classifier, cache, batch_size)

    if any(manifest.is_cache(Path(source)) for source in sources):
        if len(sources) > 1:
            raise SettingError("Give either one cache, or DICOM sources.")
        return score(Cache(sources[0]))
    with tempfile.TemporaryDirectory() as folder:
        ingest(sources, folder, classifier.recipe, **options)
        cache = Cache(folder)
        for skip in cache.skipped.to_pylist():
            if skip["reason"] not in ("duplicate", "litter"):
                on_skip(skip)
        if not len(cache):
            raise DicomprepError("The sources hold no image to predict on.")
        return score(cache)


def _pooled(classifier: Classifier, cache: Cache, batch_size: int, pool: str, reduce: str) -> list[Record]:
    scores = classifier.predict(cache, batch_size=batch_size, pool=pool, reduce=reduce)
    index = cache.columns(*pooling.columns_of(pool)).take(cache.rows).to_pylist()
    groups = pooling.groups_of(cache, cache.rows, pool)
    return [
        index[places[0]] | {"images": len(places)} | _scored(classifier, scores[name])
        for name, places in groups.items()
    ]


def _scored(classifier: Classifier, values: Scores) -> Record:
    record: Record = {"prediction": classifier.names[values.argmax()]} if classifier.kind == "classes" else {}
    return record | {"scores": {name: float(str(value)) for name, value in zip(classifier.names, values, strict=True)}}


def _records(classifier: Classifier, cache: Cache, batch_size: int) -> list[Record]:
    """A record for each frame. A dropped copy gets the scores of the image that was kept."""
    scores = classifier.predict(cache, batch_size=batch_size)
    index = cache.columns("source", *_COLUMNS).to_pylist()
    copies = defaultdict(list)
    roots = cache.sources
    for skip in cache.skipped.to_pylist():
        if (row := skip["duplicate_of"]) is not None:
            copies[index[row]["source"], index[row]["path"]].append(
                {"source": roots[skip["source"]], "path": skip["path"]}
            )
    records = []
    for row, values in zip(cache.rows.tolist(), scores, strict=True):
        record = {"source": roots[index[row]["source"]]} | {name: index[row][name] for name in _COLUMNS}
        record |= _scored(classifier, values)
        records += [
            record,
            *(record | place for place in copies.get((index[row]["source"], record["path"]), ())),
        ]
    return records


def write_records(file: IO[str], records: list[Record], as_json: bool) -> None:
    if as_json:
        file.write("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n")
        return
    names = [name for name in records[0] if name != "scores"]
    header = names + [f"score_{name}" for name in records[0]["scores"]]
    write_csv(file, header, ([*map(record.get, names), *record["scores"].values()] for record in records))
