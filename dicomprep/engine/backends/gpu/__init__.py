"""The fused CUDA back end, in Triton: for each job one table goes up, and one kernel does the work.

Triton's `/` is approximate on a GPU, and exact in its interpreter. Views are rounded to integers, so `div_rn` divides.
"""

from dicomprep.engine.backends.gpu.images import run as run
from dicomprep.engine.backends.gpu.masks import run_masks as run_masks
from dicomprep.engine.backends.gpu.scores import run_scores as run_scores
