"""The index as CSV, and planes as PNG. Files are named by row, so no header value can steer a path."""

from pathlib import Path

from PIL import Image

from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError
from dicomprep.text import write_table


def check_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DicomprepError(f"{folder} is not an empty folder. Name a new one, so that nothing is overwritten.")


def write_index(cache: Cache, path: Path) -> int:
    records = (record.values() for batch in cache.index.to_batches(4096) for record in batch.to_pylist())
    write_table(path / "index.csv" if path.is_dir() else path, cache.index.column_names, records)
    return len(cache)


def write_pngs(cache: Cache, folder: Path) -> int:
    """An 8- or 16-bit PNG for each row that has pixels, and last the index, which says what each one is."""
    check_empty(folder)
    folder.mkdir(parents=True, exist_ok=True)
    rows = cache.rows.tolist()
    for row in rows:
        Image.fromarray(cache[row]).save(folder / f"{row:07d}.png", compress_level=3)
    write_index(cache, folder)
    return len(rows)
