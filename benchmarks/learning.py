"""The examples with their defaults: what each learns, and how long that takes."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import heading, line, verdict

EXAMPLES = Path(__file__).parent.parent / "examples"
#: Each script, what it prints, where, and the least that will do.
GOALS = [
    ("dqn.py", "percent of masses found", r"DQN +(\d+)%", 80),
    ("landmark.py", "percent of episodes within 5 mm", r"DQN +(\d+)%", 80),
    ("segment.py", "Dice", r"patients: (\S+),", 0.9),
    ("pet_ct.py", "Dice", r"patients: (\S+),", 0.9),
]


def main() -> None:
    heading("Learning", "Example", "Result", "Time", "Target")
    for script, measure, pattern, least in GOALS:
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            printed = subprocess.check_output([sys.executable, EXAMPLES / script], cwd=folder, text=True)
            seconds = time.perf_counter() - started
        score = float(re.findall(pattern, printed)[0])
        line(f"`{script}`", f"{measure}: {score:g}", f"{seconds:.0f} s", verdict(f"{least}", score >= least))


if __name__ == "__main__":
    main()
