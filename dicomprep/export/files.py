"""The index as CSV, and planes as PNG. Files are named by row, so no header value can steer a path."""

from pathlib import Path

from imagecodecs import PNG, png_encode

from dicomprep.cache.reader import Cache
from dicomprep.disk import filling
from dicomprep.text import write_table


def write_index(cache: Cache, path: Path) -> int:
    index = cache.records()
    records = (record.values() for batch in index.to_batches(4096) for record in batch.to_pylist())
    write_table(path / "index.csv" if path.is_dir() else path, index.column_names, records)
    return len(index)


def write_pngs(cache: Cache, folder: Path) -> int:
    """An 8- or 16-bit PNG for each row that has pixels, and last the index, which says what each one is."""
    rows = cache.rows.tolist()
    with filling(folder):
        for row in rows:
            # For such images, a search for matches or for the best filter triples the time and gains nothing.
            data = png_encode(cache[row], level=1, strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.PAETH)
            (folder / f"{row:07d}.png").write_bytes(data)
        write_index(cache, folder)
    return len(rows)
