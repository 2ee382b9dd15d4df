"""A cache written straight from arrays, with no DICOM file and no pydicom."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

import dicomprep as dp
from dicomprep.cache.shards import checksum
from dicomprep.cache.writer import writing


def write_cache(folder: Path, side: int, planes: Iterable[np.ndarray]) -> dp.Cache:
    """A uint8 cache whose index looks like that of series of 100 slices."""
    rng = np.random.default_rng(0)
    with writing(folder, dp.Recipe(side)) as writer:
        for plane in planes:
            row, (shard, slot) = writer.new_row(), writer.append_plane(data := plane.tobytes())
            series = f"1.2.840.99.{row // 100}"
            writer.put_row(
                {"row": row, "shard": shard, "slot": slot, "checksum": checksum(data), "revision": 0}
                | {"source": 0, "path": f"{series}/{row}.dcm", "frame": 0, "instance_number": row % 100}
                | {"patient_id": series, "series_uid": series, "sop_uid": f"{series}.{rng.integers(2**62)}"}
                | {"modality": "CT", "source_height": 512, "source_width": 512, "window_rule": "window"}
                | {"mean": rng.uniform(0.4, 0.6), "std": 0.3, "flags": ["lossy"] * (row % 7 == 0)}
            )
        writer.compact()
    return dp.Cache(folder)
