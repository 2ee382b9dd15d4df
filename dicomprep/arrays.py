"""Short names for the types of the NumPy arrays that all layers pass around."""

import numpy as np
from numpy.typing import NDArray

#: The numbers of some rows of a cache.
Rows = NDArray[np.int64]
#: Planes, or volumes of them, as a cache stores them: uint8 or uint16.
Pixels = NDArray[np.unsignedinteger]
Int64s = NDArray[np.int64]
Floats = NDArray[np.float64]
Floats32 = NDArray[np.float32]
Booleans = NDArray[np.bool_]
#: Inside a kernel, a number of any width.
Integer = int | np.integer
