"""`dp.copy_cache`: a new cache of some rows, which with a key is pseudonymised.

The manifest is written last, so an interrupted copy is no cache. A mark in its folder lets the next one start over.
"""

import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache import shards, tables
from dicomprep.cache.commit import Opening, PackedCommit
from dicomprep.cache.conditions import Texts, split_commas
from dicomprep.cache.manifest import NAME, WITHHELD, Manifest, Part, shard_number
from dicomprep.cache.packed.upload import Upload
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.records import LEFT_OUT
from dicomprep.cache.selecting import unread
from dicomprep.cache.snapshot import Snapshot
from dicomprep.cache.writer import LOCK, lock, sweep
from dicomprep.disk import PathLike, output_path, sync
from dicomprep.errors import DicomprepError, SettingError, cause, one_of
from dicomprep.privacy.belongings import with_named_patients
from dicomprep.privacy.keys import Key
from dicomprep.privacy.pseudonyms import columns_to_keep, pseudonymise
from dicomprep.text import byte_size, commonest, count, printable, tally_lines
from dicomprep.urls import is_url

#: The kinds of row that may have text in their pixels. A row is of the first kind that fits it.
TEXT_KINDS = {
    "burned-in": "the header says that text is burned into the pixels",
    "screen-save": "a picture of a screen, a dose report or a protocol",
    "ultrasound": "scanners draw the patient's name above the image",
    "secondary-capture": "scanned or converted, perhaps with all that the film or the screen showed",
    "unknown": "an earlier release read it; ingest with --renew to learn its kind",
}
_SCREENS = r"screen.?(save|shot|cap)|dose.?(report|record|info)|patient.?protocol"
_UNFINISHED = ".unfinished-copy"
_UNPACKED_AT_ONCE = 32 << 20
_THREADS = 2  # so that one shard is copied while the last goes to the disk

Booleans = NDArray[np.bool_]


@dataclass
class Copy:
    """What `copy_cache` wrote. `print(copy)` explains it.

    Attributes:
        cache: The new cache's folder or URL.
        rows: How many rows it has pixels for.
        bytes: The size of their planes.
        pseudonymised: Whether it was made with a key, or of a copy that was.
        left_out: By their kind, the rows that were left out since their pixels may show text.

    Examples:
        >>> dp.copy_cache(cache, "few/", rows=[3, 5]).rows
        2
    """

    cache: str
    rows: int
    bytes: int
    pseudonymised: bool
    left_out: Counter[str] = field(default_factory=Counter)

    def to_dict(self) -> dict[str, object]:
        """The result as JSON can hold it."""
        return dict(vars(self))

    def __str__(self) -> str:
        state = "pseudonymised" if self.pseudonymised else "not pseudonymised"
        lines = [f"Copied {count(self.rows, 'row')} to {self.cache}: {byte_size(self.bytes)}, {state}."]
        lines += tally_lines("Left out, unless named in --allow", self.left_out, TEXT_KINDS)
        return "\n".join(map(printable, lines))


def copy_cache(
    cache: Cache | PathLike,
    output: PathLike,
    rows: ArrayLike | None = None,
    *,
    key: PathLike | None = None,
    keep: Texts = (),
    allow: Texts = (),
    pack: bool = False,
    storage_options: Mapping[str, object] | None = None,
) -> Copy:
    """Write a new cache of some rows, under their old numbers. Labels, masks and splits work on it as they are.

    Args:
        cache: A `Cache`, or its folder or URL.
        output: A new or empty folder, or a URL. A packed copy may also replace an earlier one of the same cache.
        rows: The rows to copy; by default all that have pixels.
        key: A key file, with which the copy is pseudonymised. If it is missing, it is made.
        keep: With a key: columns that pass just as they are, such as "series_description".
        allow: With a key: kinds of row to copy though their pixels may show text. They are "burned-in",
            "screen-save", "ultrasound", "secondary-capture" and "unknown".
        pack: Write the packed form, which can be streamed. A URL always gets that.
        storage_options: Options for fsspec, where `output` is a URL.

    Examples:
        >>> _ = dp.copy_cache(cache, "adults/", rows=cache.select("PatientAge>=18"), key="secret.key")
        >>> dp.Cache("adults/").index["path"][7].as_py()
        'file-7'
    """
    cache = as_cache(cache)
    now = cache.reopened()  # for an erasure may have come since it was opened
    source = now.commit
    folder = None if is_url(os.fspath(output)) else output_path(output).absolute()
    is_whole = rows is None and key is None and len(cache.rows) == len(cache.commit.live_rows)
    chosen = np.zeros(source.manifest.rows, bool)
    chosen[np.intersect1d(cache.rows, source.live_rows, True) if rows is None else source.check_rows(rows)] = True
    kept_columns = columns_to_keep(keep, tables.index_schema(source.manifest.tags))
    allowed = {one_of("A kind to allow", kind, TEXT_KINDS) for kind in split_commas(allow)}
    left_out: Counter[str] = Counter()
    if key is None and (kept_columns or allowed):
        raise SettingError("keep and allow are for a pseudonymised copy. Give a key too.")
    if key is not None:
        if source.manifest.withheld is not None:
            raise SettingError(
                f"{cache.path} is pseudonymised already, and under two keys no patient could be erased from the copy. "
                "Copy it without a key, or copy the cache that it came from."
            )
        if folder and Path(key).expanduser().resolve().is_relative_to(folder.resolve()):
            raise SettingError(f"The key {key} would lie in the copy. Keep it somewhere else.")
        left_out = _leave_out_text(source, chosen, allowed)
    if not chosen.any():
        why = f" All may have text in their pixels: {commonest(left_out)}. Look at them, and name their kind in allow."
        raise SettingError("There is no row to copy." + why * bool(left_out))
    if folder and folder.resolve().is_relative_to(Path(cache.path).resolve()):
        raise SettingError(f"{folder} is within the cache itself. Name a new folder somewhere else.")
    is_pseudonymised = key is not None or source.manifest.withheld is not None
    if folder and not pack:
        _check_empty(folder)
        secret = None if key is None else Key.read_or_make(key)
        with _filling(folder, source.manifest):
            _write(now, folder, chosen, is_whole, secret, kept_columns).write(folder)
        place: Path | str = folder
    else:
        upload = Upload(Opening(folder or output, storage_options=storage_options), cache.recipe)
        upload.check_follows(source, chosen, is_pseudonymised)
        secret = None if key is None else Key.read_or_make(key)
        with tempfile.TemporaryDirectory() as scratch:
            upload.commit(_write(now, Path(scratch), chosen, is_whole, secret, kept_columns, upload), Path(scratch))
        place = upload.pack.path
    if left_out:
        warnings.warn(
            f"Left out {count(left_out.total(), 'row')} whose pixels may show text: {commonest(left_out)}.",
            stacklevel=2,
        )
    copied = int(chosen.sum())
    return Copy(str(place), copied, copied * shards.plane_bytes(cache.recipe), is_pseudonymised, left_out)


def _leave_out_text(source: Snapshot, chosen: Booleans, allowed: set[str]) -> Counter[str]:
    """Take the rows out of `chosen` whose pixels may show text, and count them by kind."""
    index = source.columns("flags", "frame_type", "series_description", "modality", "sop_class")

    def has(column: str, pattern: str) -> Booleans:
        values = index[column].unique()
        fitting = values.filter(pc.match_substring_regex(values, pattern, ignore_case=True))
        return tables.booleans(pc.is_in(index[column], fitting))

    storage = r"^1\.2\.840\.10008\.5\.1\.4\.1\.1\."  # the SOP classes of PS3.4 B.5
    kinds = {
        "burned-in": tables.has_flag(index["flags"], "burned-in"),
        "screen-save": has("frame_type", _SCREENS) | has("series_description", _SCREENS),
        "ultrasound": has("modality", "^(US|IVUS|BDUS)$") | has("sop_class", rf"{storage}[36](\.|$)"),
        "secondary-capture": has("modality", "^SC$") | has("sop_class", rf"{storage}7(\.|$)"),
        "unknown": unread(source, "sop_class"),
    }
    left_out: Counter[str] = Counter()
    unsorted = chosen.copy()
    for kind, fits in kinds.items():
        if kind not in allowed:
            left_out[kind] = int((unsorted & fits).sum())
            chosen &= ~(unsorted & fits)
        unsorted &= ~fits
    return +left_out


def _check_empty(folder: Path) -> None:
    if folder.exists():
        names = {path.name for path in folder.iterdir()} - {LOCK} if folder.is_dir() else {folder.name}
        if NAME in names or (names and _UNFINISHED not in names):
            raise SettingError(f"{folder} exists and is not empty. Name a new folder, so that nothing is overwritten.")


@contextmanager
def _filling(folder: Path, like: Manifest) -> Iterator[None]:
    """A block that writes a cache into a checked folder. If it fails, none of the cache's files stay."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with lock(folder):
            if (folder / NAME).exists():
                raise DicomprepError(f"Another program has just written a cache to {folder}. Name a new folder.")
            (folder / _UNFINISHED).touch()
            sync(folder)
            try:
                sweep(folder, Manifest(like.recipe))
                yield
            finally:
                if not (folder / NAME).exists():
                    sweep(folder, Manifest(like.recipe))
                (folder / _UNFINISHED).unlink()
    except OSError as error:
        raise DicomprepError(f"Can't copy to {folder}: {cause(error)}.") from error


def _write(
    cache: Cache,
    folder: Path,
    chosen: Booleans,
    is_whole: bool,
    key: Key | None,
    keep: set[str],
    upload: Upload | None = None,
) -> Manifest:
    """Write the shards and, meanwhile, the tables. Returns the manifest that makes a cache of them."""
    source = cache.commit
    manifest = replace(source.manifest, compact=True)
    shard, slot = (column.copy() for column in source.places)
    by_shard = shards.rows_by_shard(np.where(chosen, shard, tables.NO_SHARD), slot)
    threads = ThreadPoolExecutor(_THREADS)
    try:
        parts: list[Future[Part]] = []
        for part in manifest.shards:
            if (rows := by_shard.get(shard_number(part))) is not None:
                parts.append(threads.submit(_copy_shard, cache, part, rows, folder, upload))
                slot[rows] = np.arange(len(rows))
        index = tables.with_columns(source.index, slot=slot)
        files = source.files
        if not is_whole:
            index = tables.without_rows(index, ~chosen & ~source.is_absent, LEFT_OUT)
            gave_rows = tables.files_with_rows(files, chosen)
            files = files.filter(gave_rows if key else gave_rows | tables.copies_of(files, gave_rows))
            manifest = manifest.naming_only(set(files["source"].unique().to_pylist()))
        if key:
            index, files, dropped = pseudonymise(with_named_patients(source, index), files, key, keep)
            manifest.withheld = dropped
            manifest.tags = [tag for tag in manifest.tags if tag in keep]
            manifest.sources = [WITHHELD] * len(manifest.sources)
            manifest.salt = None  # tokens would let a guessed ID be tested
        manifest.index = [tables.write_part(folder, "index", index)]
        manifest.files = [tables.write_part(folder, "files", files)]
        manifest.erasures = [tables.write_part(folder, "erasures", source.erasures)] if manifest.salt else []
        manifest.shards = [part.result() for part in parts]
    finally:
        threads.shutdown(cancel_futures=True)
    sync(folder)
    return manifest


def _copy_shard(cache: Cache, part: Part, rows: NDArray[np.int64], folder: Path, upload: Upload | None) -> Part:
    """Write some rows of one shard, in the order of their slots, as a shard of the same name."""
    source = cache.commit
    if not upload and not isinstance(source, PackedCommit):
        return shards.copy_planes(source.folder, part, source.places[1][rows], folder / part.file, cache.recipe)
    step = upload.chunk_planes if upload else -(-_UNPACKED_AT_ONCE // shards.plane_bytes(cache.recipe))
    pieces = (cache.take(rows[start : start + step]) for start in range(0, len(rows), step))
    if upload:
        return upload.add_shard(part.file, pieces)
    with closing(shards.ShardWriter(folder / part.file, cache.recipe)) as writer:
        for planes in pieces:
            writer.append(planes.data, len(planes))
        return writer.flush()
