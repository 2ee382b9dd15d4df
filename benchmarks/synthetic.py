"""A cache written straight from arrays, with no DICOM file and no pydicom."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

import dicomprep as dp
from dicomprep.cache.parquet import RULES, tags_hash
from dicomprep.cache.shards import checksum
from dicomprep.cache.writer import writing
from dicomprep.space.geometry import fit_box


def write_cache(
    folder: Path | str,
    recipe: dp.Recipe | int,
    planes: Iterable[np.ndarray],
    columns: Callable[[int], dict] = lambda row: {},
) -> dp.Cache:
    """A cache whose index looks like that of series of 100 slices. `columns` overrides that for each row."""
    rng = np.random.default_rng(0)
    recipe = recipe if isinstance(recipe, dp.Recipe) else dp.Recipe(recipe)
    height, width = recipe.shape
    shared = fit_box((0, 0, width, height), 1, recipe.shape, "pad").columns()
    shared |= {"source_height": height, "source_width": width, "modality": "CT", "window_rule": "window"}
    file = {"source": 0, "rules": RULES, "settings": tags_hash(())}
    with writing(Path(folder), recipe) as writer:
        writer.manifest.sources.append(str(Path(folder).parent / "sources"))
        for plane in planes:
            row = writer.new_row()
            ((shard, slot),) = writer.append_planes(memoryview(data := plane.tobytes()))
            series = f"1.2.840.99.{row // 100}"
            record = (
                shared
                | {"row": row, "shard": shard, "slot": slot, "checksum": checksum(data), "revision": 0}
                | {"source": 0, "path": f"{series}/{row}.dcm", "frame": 0, "instance_number": row % 100}
                | {"patient_id": series, "series_uid": series, "sop_uid": f"{series}.{rng.integers(2**62)}"}
                | {"mean": rng.uniform(0.4, 0.6), "std": 0.3, "flags": ["lossy"] * (row % 7 == 0)}
                | columns(row)
            )
            writer.put_rows([record])
            writer.files.extend([file | {"path": record["path"], "rows": [row], "digest": record["checksum"]}])
        writer.finish()
    return dp.Cache(folder)
