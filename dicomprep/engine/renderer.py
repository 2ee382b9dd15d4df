"""The renderer: a plane source and a plan in, a batch out.

Kernels that are compiled on the user's machine are checked on first use, with plain torch to fall back on. Triton needs
a recent GPU and a C compiler, which slim containers lack, and it compiles each kind of batch anew. So each kind is
trusted, or given up, by itself.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dicomprep.engine import backends, devices
from dicomprep.engine.devices import CPU
from dicomprep.engine.integers import as_int16
from dicomprep.engine.plan import MaskPlan, Plan, ScorePlan
from dicomprep.engine.recycling import Recycler
from dicomprep.engine.sources import PlaneSource
from dicomprep.engine.transfer import DeviceUpload
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.pixels.tiles import TiledPlanes

_TRIES = 3  # failures in a row after which a kind of batch stays with plain torch
_TOLERANCE = 4e-3  # on the scale 0..1: one level of uint8
_trusted: set[Hashable] = set()
_failures: Counter[Hashable] = Counter()
_FEWEST_MARKED = 16  # pixels by which a kernel for masks or scores can be told from one that writes nothing

#: Runs a kernel, and raises if its result is not that of plain torch. It says whether there was enough to compare.
_Check = Callable[[Callable[[], None]], bool]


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
        self,
        source: PlaneSource,
        plan: Plan,
        output: Output,
        out: Tensor | None = None,
        along: DeviceUpload | None = None,
    ) -> Tensor:
        """Make a batch.

        Args:
            source: Where the plan's planes are.
            plan: What to make of them.
            output: The batch's device and form.
            out: A tensor to fill instead of a new one.
            along: Arrays to take along to the device.
        """
        shape = plan.shape
        if out is None:
            out = self._allocate(shape, output)
        else:
            check_out(out, shape, output.dtype, output.device)
            increment_version(out)  # the kernels write behind autograd's back
        if 0 in shape:
            return out
        name = backends.choose(output.backend, output.device)
        if name == "cpu" and output.dtype != torch.float32:  # numba has no half floats
            return fill(out, self.render(source, plan, output._replace(dtype=torch.float32)))
        planes = source.locate(plan.planes)
        if planes.in_ram and output.device != CPU:
            devices.refuse_capture("A batch of planes that lie in RAM", "Keep them on the GPU, as dp.Resident does.")
        if name in backends.CHECKED:
            kind = (
                (planes.shape, planes.itemsize, planes.packed, planes.in_ram),
                (plan.tones.shape[1], plan.effects is None, plan.geometry and plan.geometry.kind),
                (out.dtype, out.shape[1:], out.is_contiguous()),
            )
            _run_checked(output, kind, "run", (planes, plan, out, along), partial(_compare, source, plan, out))
        else:
            backends.load(name).run(planes, plan, out, along)
        return out

    def render_masks(self, source: TiledPlanes, plan: MaskPlan, output: Output) -> Tensor:
        """Make a batch of masks, as bool; or of label maps, as int64. Only the output's device and back end count."""
        output = output._replace(dtype=torch.bool if plan.bits else torch.int64, channels_last=False)
        out = self._allocate(plan.shape, output)
        if out.numel():
            kind = source.shape, source.itemsize, plan.geometry and plan.geometry.kind, out.dtype, out.shape[1:]
            arguments = source.locate(plan.planes), plan, out
            _run_checked(output, kind, "run_masks", arguments, partial(_compare_masks, source, plan, out))
        return out

    def render_scores(self, sums: Tensor, plan: ScorePlan, out: Tensor, backend: str = "auto") -> None:
        """Write the pixels of a slab into (planes, C, H, W) `out`, which is on the device of the sums."""
        if out.numel():
            kind = len(sums), plan.decision, out.dtype, out.shape[1:]
            output = Output(sums.device, backend=backend)
            _run_checked(output, kind, "run_scores", (sums, plan, out), partial(_compare_scores, sums, plan, out))

    def _allocate(self, shape: tuple[int, ...], output: Output) -> Tensor:
        stored = (shape[0], *shape[2:], shape[1]) if output.channels_last else shape
        if output.device == CPU:
            out = self._recycler.empty(stored, output.dtype)
        else:
            try:
                out = torch.empty(stored, dtype=output.dtype, device=output.device)
            except torch.OutOfMemoryError as error:
                mend = "Make it smaller, or its images."
                raise NoRoomError(f"A batch of {shape} doesn't fit on {output.device}. {mend} {error}") from error
        return out.movedim(-1, 1).detach() if output.channels_last else out


class NoRoomError(DicomprepError, torch.OutOfMemoryError):
    """A batch doesn't fit on its device. Trainers that seek a batch size still know it for torch's own error."""


class OutError(SettingError):
    """What was given as `out` can't hold the result."""


def check_out(
    out: object,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    name: str = "out",
    channels_last: bool = True,
) -> None:
    """Raise unless `out` can be filled with a result of this form. It must be contiguous, or else `channels_last`."""
    fits = (
        isinstance(out, Tensor)
        and (out.shape, out.dtype, out.device) == (shape, dtype, device)
        and not out.requires_grad
        and (out.is_contiguous() or (channels_last and out.ndim > 3 and out.movedim(1, -1).is_contiguous()))
    )
    if not fits:
        raise OutError(
            f"{name} must be a contiguous {dtype} tensor of shape {tuple(shape)} on {device} that needs no gradient, "
            f"not {describe(out)}."
        )


def describe(out: object) -> str:
    """What was given as `out`, for an error."""
    if not isinstance(out, Tensor):
        return f"a {type(out).__name__}"
    return f"a {out.dtype} tensor of shape {tuple(out.shape)} on {out.device}"


def fill(out: Tensor, result: Tensor) -> Tensor:
    """Copy a result into a tensor that fits it."""
    with torch.inference_mode():  # the only mode in which tensors of either mode may be written
        as_int16(out).copy_(as_int16(result))
    return out


def _run_checked(output: Output, kind: Hashable, job: str, arguments: tuple, check: _Check) -> None:
    """Call a function of the output's back end. If that fails, raise if it was chosen, or else warn and use torch.

    Args:
        output: Says which back end, and on which device.
        kind: All else that can make a back end compile another kernel.
        job: The function's name in `Backend`.
        arguments: Its arguments.
        check: For a kind that isn't trusted yet. It waits for the device.
    """
    name = backends.choose(output.backend, output.device)
    if name not in backends.CHECKED:
        return getattr(backends.load(name), job)(*arguments)
    kind = name, output.device, job, kind
    required = output.backend != "auto"
    failures = _failures[kind] if _failures else 0
    if required or failures < _TRIES:
        is_new = kind not in _trusted
        if is_new:
            devices.refuse_capture("The first batch of a kind", "Make the same call once before you capture it.")
        try:
            run = getattr(backends.load(name), job)
            if not is_new:
                run(*arguments)
            elif check(partial(run, *arguments)):
                _trusted.add(kind)
            if failures:
                _failures.pop(kind, None)
            return
        except Exception as error:  # the import, the compilers and the driver each have their own
            if required or isinstance(error, torch.OutOfMemoryError) or devices.is_capturing():
                raise
            _failures[kind] += 1
            if _failures[kind] == 1:
                warnings.warn(
                    f"{name.title()} can't run on {output.device}: {cause(error)[:200]}. Such batches are made in "
                    "plain torch, which is slower. Pass backend='torch' to choose that without this warning.",
                    stacklevel=2,
                )
    getattr(backends.load("torch"), job)(*arguments)


def _require(agrees: bool) -> None:
    if not agrees:
        raise DicomprepError("The kernel's result differs from that of plain torch")


def _compare(source: PlaneSource, plan: Plan, out: Tensor, run: Callable[[], None]) -> bool:
    """The check of images, by their first and their last sample. Rounding can put a pixel across an edge."""
    run()
    samples = [0, len(out) - 1]
    part = plan.take(samples)
    expected = torch.empty(part.shape, dtype=torch.float32, device=out.device)
    backends.load("torch").run(source.locate(part.planes), part, expected, None)
    found = torch.stack([out[sample] for sample in samples]).float()
    tolerance = _TOLERANCE * float(abs(plan.tones[..., 2]).max())
    is_close = torch.isclose(found, expected, rtol=torch.finfo(out.dtype).eps, atol=tolerance)
    _require(bool(is_close.float().mean() >= 0.999))
    return True


def _compare_masks(source: TiledPlanes, plan: MaskPlan, out: Tensor, run: Callable[[], None]) -> bool:
    """The check of masks. They are mostly empty, so all samples count."""
    run()
    marked = differing = 0
    for sample, found in enumerate(out.split(1)):
        part = plan.take([sample])
        expected = torch.empty_like(found)
        backends.load("torch").run_masks(source.locate(part.planes), part, expected)
        marked += int(expected.count_nonzero())
        differing += int((found != expected).count_nonzero())
    return _judge(marked, differing)


def _compare_scores(sums: Tensor, plan: ScorePlan, out: Tensor, run: Callable[[], None]) -> bool:
    """The check of a slab's planes. These get what plain torch gives, so that a wrong kernel spoils no other slab."""
    expected = out.clone()
    backends.load("torch").run_scores(sums, plan, expected)
    marked = int((expected != out).count_nonzero())
    try:
        run()
        differing = sum(
            int((~torch.isclose(found.float(), plane.float(), 1e-4, _TOLERANCE, equal_nan=True)).count_nonzero())
            for found, plane in zip(out, expected, strict=True)
        )
    finally:
        fill(out, expected)
    return _judge(marked, differing)


def _judge(marked: int, differing: int) -> bool:
    """Raise if more pixels differ than rounding can put across an edge. Says whether enough were marked to tell."""
    _require(differing <= 2 + marked // 20)
    return marked >= _FEWEST_MARKED
