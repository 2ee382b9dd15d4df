from types import SimpleNamespace

import pytest

from dicomprep.engine import autotune


@pytest.mark.parametrize("ways", [("fast", "slow"), ("slow", "fast")])
@pytest.mark.parametrize("cold_calls", [0, 5, 12])
def test_a_slow_start_does_not_decide(ways, cold_calls, monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(autotune, "time", clock)
    taken = []

    def work(way):
        clock.now += {"fast": 1, "slow": 2}[way] + 100 * (len(taken) < cold_calls)
        taken.append(way)

    chooser = autotune.Autotuner(ways)
    for _ in range(50):
        chooser.run("a kind", work)
    assert taken[-20:] == ["fast"] * 20
    for _ in range(10):
        chooser.run("another kind", work)
    assert set(taken[-10:]) == set(ways)
