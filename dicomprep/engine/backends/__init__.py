"""The back ends that carry a plan out, one in each module."""

import os
from functools import cache
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from dicomprep.engine.plan import MaskPlan, Plan, ScorePlan
from dicomprep.engine.transfer import DeviceUpload
from dicomprep.errors import SettingError
from dicomprep.pixels.planes import Planes
from dicomprep.pixels.tiles import TiledPlanes

#: Each back end's module, by the name that users give.
MODULES = {"cpu": "cpu", "torch": "plain", "triton": "gpu"}
#: The default for each kind of device. All others get plain torch.
DEFAULTS = {"cpu": "cpu", "cuda": "triton"}
#: Those that are compiled for the user's own GPU. They are held against plain torch on first use.
CHECKED = {"triton"}
NAMES = ("auto", *MODULES)


class Backend(Protocol):
    """What the module of a back end provides."""

    def run(self, planes: Planes, plan: Plan, out: Tensor, along: DeviceUpload | None) -> None:
        """Fill `out`, which is contiguous or channels-last. A back end that uploads a table sends `along` with it."""

    def run_masks(self, planes: TiledPlanes, plan: MaskPlan, out: Tensor) -> None:
        """Fill contiguous `out`, of bool or for a label map of int64. The planes have a last axis for their layers."""

    def run_scores(self, sums: Tensor, plan: ScorePlan, out: Tensor) -> None:
        """Write some pixels of contiguous (planes, C, H, W) `out`. The others stay as they are."""


@cache
def choose(name: str, device: torch.device) -> str:
    """The back end that `name` means on a device."""
    kind = device.type
    if name == "auto":
        return DEFAULTS.get(kind, "torch")
    if name == "cpu" and kind != "cpu":
        raise SettingError(f"backend 'cpu' can't write to {device}. Use backend 'auto'.")
    if name == "triton" and kind != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise SettingError(f"backend 'triton' needs a CUDA device, not {device}. Call .to('cuda').")
    return name


@cache
def load(name: str) -> Backend:
    """Import a back end."""
    try:
        return cast(Backend, import_module(f"{__name__}.{MODULES[name]}"))
    except ModuleNotFoundError as error:
        raise SettingError(f"backend {name!r} needs the {error.name} package. Install it, or use 'auto'.") from error
