"""What an environment gives as the observation of a view."""

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import NDArray

from dicomprep.cache.reader import Cache
from dicomprep.errors import one_of
from dicomprep.replay.env.spaces import ViewSpace, VolumeViewSpace
from dicomprep.replay.observer import Observer
from dicomprep.replay.views import View
from dicomprep.space.views import VolumeView


class Camera:
    """Gives a view as (1, *size) integer "pixels", or as the numbers of its space of "views"."""

    def __init__(self, cache: Cache, size: tuple[int, ...], observe: str, views: ViewSpace | VolumeViewSpace) -> None:
        self._views = views if one_of("observe", observe, ("pixels", "views")) == "views" else None
        self._observer = Observer(cache, None, size)
        dtype = np.dtype(cache.recipe.dtype)
        self.space = views if self._views is not None else Box(0, np.iinfo(dtype).max, (1, *size), dtype.type)

    def __call__(self, view: View | VolumeView) -> NDArray:
        return self.pixels(view) if self._views is None else self._views.encode(view)

    def pixels(self, view: View | VolumeView) -> NDArray[np.unsignedinteger]:
        return self._observer(view).cpu().numpy()
