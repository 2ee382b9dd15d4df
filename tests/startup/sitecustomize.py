"""Settings that each Python started by the tests takes, through PYTHONPATH.

A process that imports torch and ends spends a third of its time in the garbage collector, and the tests start hundreds.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
