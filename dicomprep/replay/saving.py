"""A buffer's file: an uncompressed zip of one JSON text and `.npy` arrays, which `np.load` can open too."""

import json
import math
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy

from dicomprep.batches.transform import BatchTransform
from dicomprep.batches.warp import as_boxes
from dicomprep.cache.reader import Cache
from dicomprep.cache.shards import checksum
from dicomprep.errors import DicomprepError, cause, check_version
from dicomprep.recipe import Recipe, differences
from dicomprep.replay.stores import PlaneStore, ViewStore

if TYPE_CHECKING:
    from dicomprep.replay.buffer import ReplayBuffer

FORMAT = "dicomprep-replay"
VERSION = 1
_STATE = "state.json"


def write(buffer: "ReplayBuffer", file: IO[bytes]) -> None:
    ring = buffer._ring
    store = buffer._store
    priorities = buffer._priorities
    transform = buffer.transform
    used = ring.frames_used
    length = len(ring)
    settings: dict[str, Any] = {"capacity": buffer.capacity, "n_step": buffer._n_step, "gamma": buffer._gamma}
    settings |= {"history": ring.history, "prioritized": priorities is not None}
    state: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "settings": settings,
        "transform": transform and transform.to_dict(),
        "training": transform and transform.training,
        "rng": buffer._rng.bit_generator.state,
        "counters": ring.counters.tolist(),
        "open": [[env, *tail] for env, tail in buffer._open.items()],
        "resetting": [[env, *tail] for env, tail in buffer._resetting.items()],
        "fields": list(buffer._fields.arrays),
    }
    arrays = {"steps": ring.steps[:length], "links": ring.frames[:used]}
    arrays |= {f"field-{i}": array[:length] for i, array in enumerate(buffer._fields.arrays.values())}
    if priorities:
        settings |= {"alpha": priorities.alpha, "beta": priorities.beta}
        state["highest"] = priorities.highest
        arrays["priorities"] = priorities.leaves[:length]
    if isinstance(store, ViewStore):
        settings["size"] = store.size
        arrays["views"] = store.views[:used]
        state["cache"] = {"path": str(store.cache.path), "recipe": store.cache.recipe.to_dict()}
        arrays["rows"] = np.unique(store.views["row"][:used][ring.frames["users"][:used] > 0])
        arrays["checksums"] = store.cache.columns("checksum")[0].to_numpy()[arrays["rows"]]
        arrays["names"] = _names(store.cache, arrays["rows"])
    with zipfile.ZipFile(file, "w") as archive:
        if isinstance(store, PlaneStore) and store.form:
            settings["shape"] = store.form[0]
            settings["dtype"] = f"uint{8 * store.form[1]}"
            _write(archive, "planes", np.dtype(settings["dtype"]), (used, *store.form[0]), store.chunks(used))
        for name, array in arrays.items():
            _write(archive, name, array.dtype, array.shape, [array])
        archive.writestr(zipfile.ZipInfo(_STATE), json.dumps(state, indent=1))


def _write(
    archive: zipfile.ZipFile, name: str, dtype: np.dtype, shape: tuple[int, ...], chunks: Iterable[np.ndarray]
) -> None:
    with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
        npy.write_array_header_1_0(member, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})
        for chunk in chunks:
            member.write(chunk.reshape(-1).view(np.uint8).data)


def _names(cache: Cache, rows: np.ndarray) -> np.ndarray:
    """A hash of what each row is an image of, which stays when its file changes."""
    table = cache.columns("path", "frame", "patient_id").take(rows)
    return np.array([checksum(ascii(list(record.values())).encode()) for record in table.to_pylist()], np.uint64)


def read(
    cls: type["ReplayBuffer"],
    source: Path | IO[bytes],
    cache: Any,
    transform: Any,
    device: Any,
    directory: Any,
) -> "ReplayBuffer":
    try:
        with zipfile.ZipFile(source) as archive:
            state = json.loads(archive.read(_STATE))
            if state["format"] != FORMAT:
                raise ValueError("it is of another format")
            check_version(source, state["version"], VERSION)
            if transform is None and state["transform"]:
                transform = BatchTransform.from_dict(state["transform"]).train(state["training"])
            if "cache" in state:
                cache = _own_cache(archive, state["cache"], cache)
            elif cache is not None:
                raise DicomprepError(f"{source} is a buffer of planes, which takes no cache.")
            buffer = cls(**state["settings"], transform=transform, cache=cache, device=device, directory=directory)
            _restore(buffer, archive, state)
            return buffer
    except DicomprepError:
        raise
    except (
        OSError,
        EOFError,
        zipfile.BadZipFile,
        NotImplementedError,
        RuntimeError,
        ValueError,
        LookupError,
        TypeError,
    ) as error:
        raise DicomprepError(f"Can't load {source} as a replay buffer: {cause(error)}.") from error


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        array = npy.read_array(member, allow_pickle=False)
        member.read()  # reaching the end checks the CRC
        return array


def _planes(archive: zipfile.ZipFile) -> Iterator[np.ndarray]:
    """One at a time, since together they may not fit in memory."""
    with archive.open("planes.npy") as member:
        npy.read_magic(member)
        (count, *shape), _, dtype = npy.read_array_header_1_0(member)
        for _ in range(count):
            yield np.frombuffer(member.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        member.read()


def _own_cache(archive: zipfile.ZipFile, saved: dict[str, Any], given: Any) -> Cache:
    """The cache is the buffer's own if each row in use has the same pixels, or is the same image, revised."""
    try:
        cache = given if isinstance(given, Cache) else Cache(saved["path"] if given is None else given)
    except DicomprepError as error:
        raise DicomprepError(f"The buffer's views need their cache; if it has moved, pass cache=. {error}") from error
    rows = _array(archive, "rows")
    recipe = Recipe(**saved["recipe"])
    problem = None
    if cache.recipe != recipe:
        problem = f"its recipe differs ({differences(cache.recipe, recipe)})"
    elif rows.size and rows.max() >= len(cache):
        problem = f"it has no row {rows.max()}"
    else:
        checksums, revisions = (column.to_numpy()[rows] for column in cache.columns("checksum", "revision").columns)
        revised = (revisions > 0) & (_names(cache, rows) == _array(archive, "names"))
        if (wrong := (checksums != _array(archive, "checksums")) & ~revised).any():
            problem = f"its row {rows[wrong][0]} holds another image"
    if problem:
        raise DicomprepError(f"{cache.path} is not the cache that the buffer's views point into: {problem}.")
    return cache


def _restore(buffer: "ReplayBuffer", archive: zipfile.ZipFile, state: dict[str, Any]) -> None:
    ring = buffer._ring
    store = buffer._store
    steps = _array(archive, "steps")
    links = _array(archive, "links")
    buffer._open, buffer._resetting = (
        {env: (at, frame) for env, at, frame in state[key]} for key in ("open", "resetting")
    )
    buffer._rng.bit_generator.state = state["rng"]
    ring.restore(steps, links, state["counters"], [*buffer._open.values(), *buffer._resetting.values()])
    for i, name in enumerate(state["fields"]):
        values = _array(archive, f"field-{i}")
        buffer._fields.arrays[name] = np.zeros((buffer.capacity, *values.shape[1:]), values.dtype)
        buffer._fields.arrays[name][: len(ring)] = values
    if buffer._priorities:
        leaves = _array(archive, "priorities").astype(np.float64)
        if leaves.shape != (len(ring),) or not (leaves > 0).all():
            raise ValueError("its priorities are out of range")
        buffer._priorities.restore(leaves)
        buffer._priorities.highest = float(state["highest"])
    if isinstance(store, ViewStore):
        store.make_room(len(links), None)
        store.views[: len(links)] = _array(archive, "views")
        as_boxes(store.views["box"][: len(links)], len(links))
    elif len(links):
        for frame, plane in zip(range(len(links)), _planes(archive), strict=True):
            store.make_room(frame + 1, plane)
            store.write(frame, store.accept(plane, "A saved plane"))
