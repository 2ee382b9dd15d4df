"""`dp.erase` and `dp.readmit`: removing patients or rows from a cache for good, and letting them in again.

An erasure is one commit. New shards and tables are written beside the old ones, which go once the manifest is replaced.
"""

import secrets
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache import shards, tables
from dicomprep.cache.erasures import Erasures, Patient
from dicomprep.cache.manifest import SURVEY, Part, packed_error, shard_number
from dicomprep.cache.packed.pack import is_packed
from dicomprep.cache.reader import Cache
from dicomprep.cache.records import ARCHIVE, ERASED, Record
from dicomprep.cache.snapshot import Snapshot
from dicomprep.cache.summary import tally
from dicomprep.cache.writer import CacheWriter, leftovers, writing
from dicomprep.disk import PathLike, read_at, sync
from dicomprep.errors import SettingError
from dicomprep.privacy.belongings import Belongings, UnknownPatient, find_belongings, parse_patients
from dicomprep.privacy.keys import Key
from dicomprep.text import commonest, count, printable, spans

Patients = str | int | Iterable[str | int]
_NAMING = ("row", "path", "frame", "patient_id", "study_uid", "sop_uid", "flags", "checksum", "first_checksum")


@dataclass
class Erasure:
    """What `erase` removed, or would remove. `print(erasure)` explains it.

    Attributes:
        cache: The cache's folder.
        dry_run: Whether nothing was changed.
        patients: The Patient IDs whose later files are kept out too.
        rows: The rows that were erased.
        images: How many of those each Patient ID has.
        files: The paths whose records went, also those of skipped files and copies.
        twins: Other rows that have the very same pixels as an erased one. They stay.

    Examples:
        >>> erasure = dp.erase("cache/", patients=["003"], dry_run=True)
        >>> erasure.rows, erasure.files
        ([2], ['chest/02.dcm', 'labels.csv'])
    """

    cache: str
    dry_run: bool
    patients: list[str] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    images: dict[str, int] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    twins: list[int] = field(default_factory=list)

    def to_dict(self) -> dict[str, object]:
        """The erasure as JSON can hold it."""
        return dict(vars(self))

    def __str__(self) -> str:
        if not self.rows and not self.files and not self.patients:
            return printable(f"Nothing of that is left in {self.cache}: it was erased before.")
        lines = [
            f"{'Would erase' if self.dry_run else 'Erased'} {count(len(self.rows), 'row')} and the records of "
            f"{count(len(self.files), 'file')} from {self.cache}.",
            f"Patients: {commonest(self.images, 10)}",
            f"Rows:     {spans(self.rows) or 'none'}",
            f"Files:    {_some(self.files)}",
            "A later ingest passes over these images"
            + (
                ", and all new files of these patients." if self.patients else ". To keep a patient out, use --patient."
            ),
        ]
        if self.twins:
            lines.append(_about_twins(self.twins))
        return "\n".join(map(printable, lines))


def _some(texts: Iterable[str], most: int = 10) -> str:
    listed = list(texts)
    return ", ".join(listed[:most]) + f", and {len(listed) - most:,} more" * (len(listed) > most) or "none"


def _about_twins(rows: list[int]) -> str:
    return (
        f"The very same pixels stay in {count(len(rows), 'other row')}: {spans(rows)}. Erase those too if they must go."
    )


def erase(
    cache: Cache | PathLike,
    patients: Patients | None = None,
    rows: ArrayLike | None = None,
    *,
    key: PathLike | None = None,
    dry_run: bool = False,
) -> Erasure:
    """Remove patients or rows from a cache for good. Other rows keep their numbers and their pixels.

    A later ingest doesn't bring them back, until `readmit` allows it. If this is interrupted, call it again.

    Args:
        cache: A `Cache`, which is refreshed, or its folder.
        patients: Patient IDs. Where several issuers have given one, write it as "ID^^^issuer".
        rows: Single rows. Other images of their patients stay, and can still be added.
        key: For a pseudonymised copy: its key file, so that `patients` can be the true IDs.
        dry_run: Only say what would go.

    Examples:
        >>> dp.erase(cache, patients=["003"]).rows
        [2]
        >>> cache.rows[:4].tolist()
        [0, 1, 3, 4]
    """
    folder = plain_folder(cache)
    snapshot = Snapshot(folder)
    named = _named(patients, rows)
    typed = ["^^^".join(filter(None, patient)) for patient in named]
    if key is not None:
        if snapshot.manifest.withheld is None:
            raise SettingError(f"{folder} is not pseudonymised, so it takes no key.")
        named = list(map(Key.read(key).patient, named))
    try:
        theirs = find_belongings(snapshot, named, rows)
    except UnknownPatient as error:
        hint = " Is that the key of this copy?" if key else " For a true ID, give its key too."
        hint *= snapshot.manifest.withheld is not None
        raise SettingError(
            printable(f"{folder} has no patient {typed[error.args[0]]!r}.{hint} Nothing was erased.")
        ) from None
    is_unfinished = snapshot.manifest.salt and leftovers(folder, snapshot.manifest)
    if not named and not np.size([] if rows is None else rows) and not is_unfinished:
        raise SettingError("There is nothing to erase: no patient is named, and no row is chosen.")
    if dry_run:
        return _describe(snapshot, theirs, dry_run)
    with writing(folder, None) as writer:  # which removes what an interrupted erasure has left
        if writer.before.manifest != snapshot.manifest:
            theirs = find_belongings(writer.before, named, rows)
        erasure = _describe(writer.before, theirs, dry_run)
        (folder / SURVEY).unlink(missing_ok=True)
        if erasure.rows or erasure.files or erasure.patients:
            _remove(writer, theirs, erasure.twins)
    sync(folder)
    if erasure.twins:
        warnings.warn(_about_twins(erasure.twins), stacklevel=2)
    if type(cache) is Cache:
        cache.refresh()
    return erasure


def plain_folder(cache: Cache | PathLike) -> Path:
    """The folder of a cache that is to be changed. Raises for a packed one."""
    path = cache.path if isinstance(cache, Cache) else cache
    if is_packed(path):
        raise packed_error(path)
    return Path(path).expanduser().absolute()


def _named(patients: Patients | None, rows: ArrayLike | None) -> list[Patient]:
    if patients is None and rows is None:
        raise SettingError("Name some patients or rows.")
    is_list = isinstance(patients, Iterable) and not isinstance(patients, str)
    return parse_patients(() if patients is None else patients if is_list else [patients])  # type: ignore[arg-type]


def _describe(snapshot: Snapshot, theirs: Belongings, dry_run: bool) -> Erasure:
    index = snapshot.columns("patient_id", "checksum", "flags")
    own = index.filter(theirs.rows)
    planes = [record["checksum"] for record in own.to_pylist() if "blank" not in record["flags"]]
    is_twin = np.isin(tables.integers(index["checksum"]), np.array(planes, np.uint64)) & ~theirs.rows
    return Erasure(
        str(snapshot.folder),
        dry_run,
        list(dict.fromkeys(patient.id for patient in theirs.patients)),
        np.flatnonzero(theirs.rows).tolist(),
        tally(own["patient_id"]),
        snapshot.file_columns("path")[0].filter(theirs.files).to_pylist(),
        np.flatnonzero(is_twin & (snapshot.places[0] != tables.NO_SHARD)).tolist(),
    )


def _remove(writer: CacheWriter, theirs: Belongings, twins: list[int]) -> None:
    before = writer.before
    writer.manifest.salt = writer.manifest.salt or secrets.token_hex(16)
    tokens = _tokens(Erasures(writer.manifest.salt), before, theirs, twins)
    shard, slot = _drop_planes(writer, theirs.rows)
    index = tables.without_rows(tables.with_columns(before.index, shard=shard, slot=slot), theirs.rows, ERASED)
    erasures = pa.concat_tables([before.erasures, pa.Table.from_pylist(tokens, tables.ERASURES)])
    writer.finish_with(index, before.files.filter(~theirs.files), erasures)


def _tokens(hashing: Erasures, before: Snapshot, theirs: Belongings, twins: list[int]) -> list[Record]:
    """Records for the table of erasures. Those of an image say whose it was, so that `readmit` finds them."""
    records: list[Record] = []
    owners = {}
    for patient in theirs.patients:
        tokens = hashing.of_patient(patient)
        owners[patient] = tokens[0]
        records += [{"token": token, "patient": tokens[0]} for token in tokens]
    studies = before.index["study_uid"]
    is_of_their_study = tables.booleans(pc.is_in(studies, studies.filter(theirs.rows).unique()))
    done = set(studies.filter(is_of_their_study & ~theirs.rows).to_pylist())  # others have these UIDs too
    staying = set(before.index["checksum"].take(np.array(twins, np.int64)).to_pylist())
    for record in before.index.select(_NAMING).filter(theirs.rows).to_pylist():
        owner = theirs.owners.get(record["row"])
        by_name, *by_pixels = hashing.of_image(record)
        tokens = [by_name] if record["checksum"] in staying else [by_name, *by_pixels]
        if owner and record["study_uid"] and record["study_uid"] not in done:
            tokens.append(hashing.of_study(record["study_uid"]))
            done.add(record["study_uid"])
        elif not owner and record["patient_id"]:
            tokens.append(hashing.of_acquaintance(record["patient_id"]))
        about = {"patient": owner and owners[owner], "identity": int(before.identities[record["row"]])}
        records += [about | {"token": token} for token in tokens]
    return records


def _drop_planes(writer: CacheWriter, is_erased: NDArray[np.bool_]) -> tuple[NDArray, NDArray]:
    """Write the shards anew that hold planes of some rows. Returns each row's shard and slot."""
    shard, slot = (column.copy() for column in writer.before.places)
    by_shard = shards.rows_by_shard(shard, slot)
    checksums = np.stack([writer.before.identities, tables.integers(writer.before.index["checksum"])], axis=1)
    strangers = checksums[~is_erased & ~writer.before.is_absent]
    for part in list(writer.manifest.shards):
        rows = by_shard.get(shard_number(part), np.empty(0, np.int64))
        kept = rows[~is_erased[rows]]
        if len(kept) == len(rows):
            unused = _unused_planes(writer, part, slot[rows])
            if not unused.size or (np.isin(unused, strangers) & ~np.isin(unused, checksums[is_erased])).all():
                continue
        shard[kept] = writer.repack_shard(part, slot[kept])
        slot[kept] = np.arange(len(kept))
    return shard, slot


def _unused_planes(writer: CacheWriter, part: Part, used: NDArray) -> NDArray[np.uint64]:
    """The checksums of a shard's planes that no row points to any more. Only these can tell whose they were."""
    if len(used) == part.length:
        return np.empty(0, np.uint64)
    size = shards.plane_bytes(writer.recipe)
    shards.check_size(writer.folder, part, writer.recipe)
    with open(writer.folder / part.file, "rb") as file:
        offsets = shards.HEADER_BYTES + size * np.setdiff1d(np.arange(part.length), used)
        return np.array([shards.checksum(read_at(file, offset, size)) for offset in offsets.tolist()], np.uint64)


def readmit(cache: Cache | PathLike, patients: Patients | None = None, rows: ArrayLike | None = None) -> None:
    """Let erased patients or images into a cache again. The next ingest that finds their files adds them.

    Args:
        cache: A `Cache` or its folder.
        patients: Patient IDs, as they were given to `erase`.
        rows: Rows that were erased by themselves, and not with their patient. Or "all" for all such images, also those
            whose rows went with an `overwrite`.

    Examples:
        >>> _ = dp.erase(cache, patients=["003"])
        >>> dp.readmit(cache, patients=["003"])
        >>> dp.ingest("archive/", "cache/", modality="CR").images
        1
    """
    named = _named(patients, rows)
    with writing(plain_folder(cache), None) as writer:
        before = writer.before
        erasures = before.erasures
        is_lifted = np.zeros(len(erasures), bool)
        for patient in named:
            is_lifted |= _of_patient(before, patient)
        if isinstance(rows, str) and rows == "all":
            is_lifted |= tables.booleans(erasures["patient"].is_null())
            rows = None
        for row in before.check_range([] if rows is None else rows).ravel().tolist():
            is_own = pc.equal(erasures["identity"], pa.scalar(int(before.identities[row]), pa.uint64()))
            found = tables.booleans(pc.and_(is_own, erasures["patient"].is_null()))
            if not before.is_absent[row] or not found.any():
                raise SettingError(f"Row {row} of {writer.folder} is not erased, or was erased with its patient.")
            is_lifted |= found
        files = before.files
        # Archives, and files of which only some frames were erased, would pass for unchanged.
        is_partial = tables.files_with_rows(files, before.is_absent) | tables.booleans(
            pc.equal(files["reason"], ARCHIVE)
        )
        unread = {name: pc.if_else(is_partial, 0, files[name]) for name in ("size", "stamp")}
        writer.finish_with(before.index, tables.with_columns(files, **unread), erasures.filter(~is_lifted))


def _of_patient(snapshot: Snapshot, patient: Patient) -> NDArray[np.bool_]:
    """Which records of the table of erasures belong to a patient. Raises if none does."""
    erasures = snapshot.erasures
    matching = pa.array(list(snapshot.tokens(patients_only=True).matching(patient)), pa.uint64())
    owners = erasures["patient"].filter(pc.is_in(erasures["token"], matching)).unique()
    if not len(owners):
        raise SettingError(printable(f"No patient {patient.id!r} is erased from {snapshot.folder}."))
    if len(owners) > 1 and not patient.issuer:
        raise SettingError(printable(f"Several issuers' patients {patient.id!r} are erased. Write ID^^^issuer."))
    return tables.booleans(pc.is_in(erasures["patient"], owners))
