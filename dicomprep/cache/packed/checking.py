"""Checking a packed cache: every chunk is fetched, whatever a mirror has, and each plane compared with the index."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import ArrayLike

from dicomprep.cache import shards
from dicomprep.cache.packed.pack import DOWNLOADS, Contents, Pack
from dicomprep.errors import DicomprepError


def check_chunks(pack: Pack, contents: Contents, chosen: ArrayLike | None) -> tuple[int, list[str], list[int]]:
    """Check the chunks of some rows, or of all.

    Returns:
        How many rows were checked, a sentence for each damaged chunk, and the damaged rows.
    """
    snapshot = pack.snapshot(contents, pack.table)
    rows = snapshot.live_rows
    shard, slot = (column[rows] for column in snapshot.places)
    numbers = contents.chunks_of(shard, slot)
    slots = slot % contents.chunk_planes
    expected = snapshot.checksums[rows]
    members = shards.rows_by_shard(numbers, slots)
    if chosen is not None:
        wanted = numbers[np.isin(rows, snapshot.check_rows(chosen))]
        members = {number: members[number] for number in wanted.tolist()}

    def check(number: int) -> tuple[str, list[int]]:
        in_chunk = members[number]
        try:
            planes = pack.chunk(contents, number)
        except DicomprepError as error:
            return str(error), rows[in_chunk].tolist()
        found = np.array([shards.checksum(planes[slot].data) for slot in slots[in_chunk]], np.uint64)
        problem = f"The chunk {contents.chunks[number]} was packed from damaged planes."
        return problem, rows[in_chunk[found != expected[in_chunk]]].tolist()

    with ThreadPoolExecutor(DOWNLOADS) as threads:
        failed = [(problem, damaged) for problem, damaged in threads.map(check, members) if damaged]
    damaged = sorted(row for _, damaged_rows in failed for row in damaged_rows)
    return sum(map(len, members.values())), [problem for problem, _ in failed], damaged
