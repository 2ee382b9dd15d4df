"""The renderer: a plane source and a plan in, a batch out."""

from typing import NamedTuple

import torch
from torch import Tensor

from dicomprep.engine import backends, fallback
from dicomprep.engine.plan import Plan
from dicomprep.engine.recycling import Recycler
from dicomprep.engine.sources import PlaneSource
from dicomprep.engine.transfer import CPU, Parcel
from dicomprep.errors import SettingError


class Output(NamedTuple):
    """Where a batch goes, in what form, and which back end makes it."""

    device: torch.device = CPU
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    backend: str = "auto"


class Renderer:
    """Carries plans out. It may be shared among threads, and it keeps the memory of dropped CPU batches to use again.

    Examples:
        >>> tones = np.array([[[1 / 255, 0, 1, 0]]], np.float32)  # one channel, on the scale 0..1
        >>> plan = Plan(np.array([[3], [5]]), cache.recipe.shape, tones)
        >>> Renderer().render(cache, plan, Output()).shape
        torch.Size([2, 1, 224, 224])
    """

    def __init__(self) -> None:
        self._recycler = Recycler()

    def render(
        self, source: PlaneSource, plan: Plan, output: Output, out: Tensor | None = None, parcel: Parcel | None = None
    ) -> Tensor:
        """Make a batch.

        Args:
            source: Where the plan's planes are.
            plan: What to make of them.
            output: The batch's device and form.
            out: A tensor to fill instead of a new one.
            parcel: Arrays to take along to the device.
        """
        if out is None:
            out = self._allocate(plan.shape, output)
        else:
            _check_out(out, plan.shape, output)
            torch.autograd.graph.increment_version(out)  # the kernels write behind autograd's back
        if not out.numel():
            return out
        name = backends.choose(output.backend, output.device)
        if name == "cpu" and output.dtype != torch.float32:  # numba has no half floats
            return out.copy_(self.render(source, plan, output._replace(dtype=torch.float32)))
        if name in backends.CHECKED:
            fallback.run_checked(name, source, plan, out, parcel, required=output.backend != "auto")
        else:
            backends.load(name).run(source.locate(plan.planes), plan, out, parcel)
        return out

    def _allocate(self, shape: tuple[int, ...], output: Output) -> Tensor:
        stored = (shape[0], *shape[2:], shape[1]) if output.channels_last else shape
        if output.device == CPU:
            out = self._recycler.empty(stored, output.dtype)
        else:
            out = torch.empty(stored, dtype=output.dtype, device=output.device)
        return out.movedim(-1, 1).detach() if output.channels_last else out


def _check_out(out: object, shape: tuple[int, ...], output: Output) -> None:
    fits = (
        isinstance(out, Tensor)
        and (out.shape, out.dtype, out.device) == (shape, output.dtype, output.device)
        and not out.requires_grad
        and (out.is_contiguous() or out.movedim(1, -1).is_contiguous())
    )
    if not fits:
        raise SettingError(f"out must be a contiguous {output.dtype} tensor of shape {shape} on {output.device}.")
