"""Replay on several streams, with made-up streams that know what is ordered before what."""

from itertools import combinations

import numpy as np
import pytest
import torch

import dicomprep as dp
from dicomprep.engine import devices
from dicomprep.engine.backends import cpu
from dicomprep.replay.plane_pool import PlanePool


class Stream:
    """`past` holds the uses of memory that are sure to be over before the next one on this stream begins."""

    def __init__(self):
        self.past = set()

    def record_event(self):
        return frozenset(self.past)

    def wait_event(self, event):
        self.past |= event


@pytest.mark.parametrize("seed", range(3))
def test_no_write_of_a_frame_can_overtake_a_read_or_a_write_of_it(monkeypatch, seed):
    rng, all_streams, uses = np.random.default_rng(seed), [Stream() for _ in range(3)], []
    now = [all_streams[0]]

    def use(kind, addresses):
        uses.append((kind, set(addresses), set(now[0].past)))
        now[0].past.add(len(uses) - 1)

    class Block(torch.Tensor):
        def copy_(self, *arguments, **options):
            use("write", [self.data_ptr()])
            return super().copy_(*arguments, **options)

    def new_block(pool, count, what):
        return torch.empty((count, *pool.shape), dtype=torch.uint8).as_subclass(Block)

    run = cpu.run
    monkeypatch.setattr(cpu, "run", lambda planes, *rest: use("read", planes.addresses.flat) or run(planes, *rest))
    monkeypatch.setattr(devices, "current_stream", lambda device: now[0])
    monkeypatch.setattr(PlanePool, "_new_block", new_block)
    monkeypatch.setattr(PlanePool, "equals", lambda *_: False)
    buffer = dp.ReplayBuffer(3, dp.BatchTransform(0, 1), seed=0)
    for step in range(60):
        now[0] = all_streams[rng.integers(3)]
        if step == 0 or rng.random() < 0.6:
            buffer.add(np.full((2, 2), step, "u1"), step, 0, np.full((2, 2), step + 1, "u1"), True)
        else:
            batch = buffer.sample(2)
            assert (batch.obs[:, 0, 0, 0] * 255).round().tolist() == batch.action.tolist()
    conflicts = [
        (number, first[0], second[0], second[2])
        for (number, first), (_, second) in combinations(enumerate(uses), 2)
        if first[1] & second[1] and "write" in (first[0], second[0])
    ]
    assert {conflict[1:3] for conflict in conflicts} == {("write", "read"), ("read", "write"), ("write", "write")}
    assert all(earlier in past for earlier, _, _, past in conflicts)
