"""The transform's fixed steps as ordinary torch operations, for `torch.compile`, `torch.jit.trace` and ONNX."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dicomprep.batches.maker import BatchMaker, channel_tones
from dicomprep.engine.integers import as_int16, to_float
from dicomprep.pixels.filters import axis_weights


def is_exporting() -> bool:
    """Whether the call is being recorded as a graph that will run without dicomprep."""
    # Under `torch.compile`, torch 2.9 claims to be exporting too.
    return torch.jit.is_tracing() or (torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling())


def obstacle(maker: BatchMaker, batch: object) -> str | None:
    """Why the transform of a batch can't be recorded, or None if it can."""
    if not isinstance(batch, Tensor) or batch.dtype not in (torch.uint8, torch.uint16) or batch.ndim not in (3, 4):
        return "its input must be a uint8 or uint16 tensor of shape (B, H, W) or (B, C, H, W)"
    channels = 1 if batch.ndim == 3 else batch.shape[1]
    if channels not in ((len(maker.slices),) if maker.slices else (1, len(maker.mean))):
        return "its input has the wrong number of channels"
    if maker.zscore:
        return "zscore needs the statistics of a cache's stacks"
    if maker.augment is not None:
        return "it augments; call .eval() first"
    return None


def traced(maker: BatchMaker, batch: Tensor) -> Tensor:
    output = maker.output
    batch = batch.to(output.device)
    x = batch.float() if is_exporting() else to_float(as_int16(batch))  # ONNX can't view one dtype as another
    x = x[:, None] if x.ndim == 3 else x
    if maker.crop:
        height, width = maker.crop
        top = round((int(x.shape[2]) - height) / 2)
        left = round((int(x.shape[3]) - width) / 2)
        x = F.pad(x, (-left, left + width - int(x.shape[3]), -top, top + height - int(x.shape[2])))
    if maker.size and is_exporting():  # exporters and runtimes disagree on antialiasing, but not on sums
        x = _resize(x, maker.size[0]).transpose(2, 3)
        x = _resize(x, maker.size[1]).transpose(2, 3)
    elif maker.size:
        x = F.interpolate(x, maker.size, mode="bilinear", antialias=True)
    tones = channel_tones(maker.mean, maker.std, maker.windows, maker.units, 1 if batch.dtype == torch.uint8 else 2)
    gain, offset, scale, shift = (
        torch.tensor(column, dtype=torch.float32, device=x.device)[:, None, None] for column in zip(*tones, strict=True)
    )
    x = ((x * gain + offset).clamp(0, 1) * scale + shift).to(output.dtype)
    return x.contiguous(memory_format=torch.channels_last if output.channels_last else torch.contiguous_format)


def _resize(x: Tensor, size: int) -> Tensor:
    """Resize the last axis but one, by a product with the filter's matrix."""
    length = int(x.shape[-2])
    starts, weights = axis_weights(length, 0.0, float(length), size, "bilinear")
    matrix = np.zeros((size, length), np.float32)
    np.put_along_axis(matrix, starts[:, None] + np.arange(weights.shape[1]), weights, axis=1)
    return torch.tensor(matrix, device=x.device) @ x
