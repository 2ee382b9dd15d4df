"""The examples with their defaults: what each learns, and how long that takes."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import heading, line, verdict

EXAMPLES = Path(__file__).parent.parent / "examples"
CHESTS = EXAMPLES.parent.parent / "shared/chests"
#: Each script, what it prints, where, and the least that will do.
GOALS = [
    ("dqn.py", "percent of masses found", r"DQN +(\d+)%", 80),
    ("landmark.py", "percent of episodes within 5 mm", r"DQN +(\d+)%", 80),
    ("studies.py", "AUC", r"auc on .*patients: (\S+)", 0.9),
    ("segment.py", "Dice", r"patients: (\S+),", 0.9),
    ("pet_ct.py", "Dice", r"patients: (\S+),", 0.9),
]


def run(script: str, *arguments: object) -> tuple[str, str]:
    """What an example prints, and how long it takes."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        command = [sys.executable, EXAMPLES / script, *map(str, arguments)]
        printed = subprocess.check_output(command, cwd=folder, text=True)
        return printed, f"{time.perf_counter() - started:.0f} s"


def chests(seed: int) -> None:
    """The DQN on real radiographs."""
    files = CHESTS / "chests.zip", CHESTS / "labels.csv"
    printed, seconds = run("dqn.py", *files, "--key", "patientId", "--on", "stem", "--seed", seed)
    results = [" ".join(text.split()) for text in printed.splitlines() if "IoU" in text]
    iou = float(results[-1].split()[-1])
    line(f"`dqn.py` on radiographs, seed {seed}", ". ".join(results), seconds, verdict("0.33", iou >= 0.33))


def main() -> None:
    heading("Learning", "Example", "Result", "Time", "Target")
    for script, measure, pattern, least in GOALS:
        printed, seconds = run(script)
        score = float(re.findall(pattern, printed)[0])
        line(f"`{script}`", f"{measure}: {score:g}", seconds, verdict(f"{least}", score >= least))
    if not CHESTS.is_dir():
        print(f"The radiographs were skipped: {CHESTS} is absent.")
        return
    for seed in range(3):
        chests(seed)


if __name__ == "__main__":
    main()
