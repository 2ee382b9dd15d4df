"""Saving a network to a safetensors file, and making sure that the same network is loaded from it.

Weights don't show a changed stride, dilation or pooling. So networks are compared by their outputs for one input.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from dicomprep.checks import check_version
from dicomprep.disk import PathLike, replacing
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.models import architectures, hugging_face
from dicomprep.models.architectures import LIBRARIES, Architecture, candidates, on_cpu, unwrapped
from dicomprep.models.weights import State

KEY = "dicomprep"  #: of the file's metadata
PLAIN = "plain"
OWN = "own"
VERSION = 4
SMALL = {2: (64, 64), 3: (32, 32, 32)}  #: by its axes, an input that most networks take
_MOST_OUTPUTS = 4096  # of a map, which is thinned beyond them


class Probe(NamedTuple):
    """A network's outputs for a fixed input."""

    shape: tuple[int, ...]
    outputs: Tensor


def probe(model: nn.Module, channels: int, size: tuple[int, ...]) -> Probe | None:
    """Run a network on a fixed input, a small one if it accepts that. None if it takes no batch of images at all."""
    for shape in ((1, channels, *SMALL[len(size)]), (1, channels, *size)):
        with suppress(Exception):  # networks object to an input in every way
            if isinstance(outputs := _run(model, shape), Tensor):
                return Probe(shape, outputs)
    return None


def _run(model: nn.Module, shape: tuple[int, ...]) -> Tensor:
    images = torch.arange(torch.Size(shape).numel(), dtype=torch.float64, device="cpu").square().sin().float()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        outputs = logits_of(model(images.view(shape)))
    is_map = isinstance(outputs, Tensor) and outputs.ndim > 3 and outputs.numel() > _MOST_OUTPUTS
    return outputs[..., ::8, ::8] if is_map else outputs


def logits_of(outputs: Any) -> Tensor:
    """Extract the logits from a network's output, also from a transformers object or a torchvision segmenter's dict."""
    return outputs["out"] if isinstance(outputs, dict) and "out" in outputs else hugging_face.as_tensor(outputs)


def _agrees(model: nn.Module, expected: Probe, within: float = 1e-4) -> bool:
    scale = float(expected.outputs.nan_to_num().abs().max())
    with suppress(Exception):
        return torch.allclose(
            _run(model, expected.shape), expected.outputs, rtol=0, atol=within * scale, equal_nan=True
        )
    return False


def check_state(model: nn.Module) -> None:
    """Raise unless all of a network's state is ordinary tensors."""
    for name, value in unwrapped(model).state_dict().items():
        is_tensor = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        if not is_tensor or value.is_meta or value.is_sparse or value.is_quantized:
            raise SettingError(f"The model can't be saved: its state {name!r} is not a filled, dense tensor.")


def recognise(model: nn.Module, tried: Probe) -> Architecture | str:
    """The architecture of a float32 network on the CPU: `PLAIN`, a named one, or `OWN`."""
    state = model.state_dict()
    lookalike = None
    with suppress(DicomprepError):
        if _agrees(architectures.from_state(state, ""), tried):
            return PLAIN
        lookalike = "a plain ResNet"
    for candidate in candidates(model, tried.shape[1]):
        with suppress(RuntimeError, TypeError, ValueError, AssertionError):
            if _agrees(candidate.with_state(state, tried.outputs.shape[-1]), tried):
                return candidate
            lookalike = candidate.name
    if lookalike and type(model).__module__.startswith(LIBRARIES):
        raise SettingError(
            f"The model has the weights of {lookalike} but gives other outputs, so it would load as another network. "
            "Pass own=True, and give the module back with dp.Classifier.load(path, model=...)."
        )
    return OWN


def pack(
    model: nn.Module, network: Architecture | str, channels: int, size: tuple[int, ...]
) -> tuple[State, dict[str, Any]]:
    """The tensors to save, and what the metadata says of their network."""
    if isinstance(network, Architecture) and network.library == "transformers":
        return hugging_face.published_state(on_cpu(model)), {"network": network._asdict()}
    state = {name: tensor.detach().cpu() for name, tensor in unwrapped(model).state_dict().items()}
    state = {
        name: (t.float() if t.is_floating_point() else t).clone(memory_format=torch.contiguous_format)
        for name, t in state.items()
    }
    if network == PLAIN:
        return architectures.from_state(state, "The model").state_dict(), {}
    if isinstance(network, Architecture):
        return state, {"network": network._asdict()}
    about: dict[str, Any] = {"library": OWN, "name": type(unwrapped(model)).__name__}
    if tried := try_copy(model, channels, size)[1]:
        about["probe"] = {"shape": tried.shape, "outputs": tried.outputs.tolist()}
    return state, {"network": about}


def try_copy(model: nn.Module, channels: int, size: tuple[int, ...]) -> tuple[nn.Module, Probe | None]:
    """A copy on the CPU and its probe; or the network itself and None, if it can't be copied."""
    with suppress(RuntimeError, TypeError):
        model = on_cpu(model)
        return model, probe(model, channels, size)
    return model, None


def unpack(state: State, about: dict[str, Any], given: nn.Module | None, path: PathLike) -> nn.Module:
    """The network that `pack` described. `given` is filled in place of a new one."""
    if given is not None and not isinstance(given, nn.Module):
        raise SettingError(f"model must be a torch.nn.Module, not {type(given).__name__}. Call what builds it.")
    network = about.get("network")
    try:
        if given is None and network is None:
            return architectures.from_state(state, path)
        if given is None and network and network["library"] != OWN:
            return Architecture(**network).with_state(state, len(about["names"]))
        if given is None:
            raise DicomprepError(
                f"{path} holds a network of your own, {about['network']['name']!r}. Give one of its kind, as in "
                f"dp.{'Segmenter' if 'segmenter' in about else 'Classifier'}.load(path, model=...) or "
                "--model package.module:function."
            )
        if network and network["library"] == "transformers":
            state = unwrapped(Architecture(**network).with_state(state, len(about["names"]))).state_dict()
        unwrapped(given.float().cpu().eval()).load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        raise DicomprepError(f"The weights of {path} don't fit the network: {cause(error)}.") from error
    saved = (network or {}).get("probe")
    if saved and not _agrees(
        given, Probe(tuple(saved["shape"]), torch.tensor(saved["outputs"], device="cpu")), within=1e-2
    ):
        raise DicomprepError(f"The model takes the weights of {path}, but is another network: its outputs differ.")
    return given


def write(path: PathLike, state: State, about: dict[str, Any]) -> None:
    with replacing(Path(path).expanduser()) as temporary:
        temporary.write_bytes(save(dict(state), {KEY: json.dumps({"version": VERSION} | about)}))


@contextmanager
def reading(path: PathLike) -> Iterator[tuple[State, dict[str, Any]]]:
    """Yield a checkpoint's tensors and metadata. A missing or wrong entry in the block is blamed on the file."""
    try:
        with safe_open(Path(path).expanduser(), "pt") as file:
            if KEY not in (metadata := file.metadata() or {}):
                raise DicomprepError(f"{path} holds weights but no recipe. Save it with dp.Classifier.save.")
            about = json.loads(metadata[KEY])
            check_version(path, about["version"], VERSION)
            yield {name: file.get_tensor(name) for name in file.keys()}, about  # noqa: SIM118
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DicomprepError(f"Can't load the checkpoint {path}: {cause(error)}.") from error


def is_segmenter(path: PathLike) -> bool:
    with reading(path) as (_, about):
        return "segmenter" in about


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a network in evaluation mode for a block, and then restore the mode of each of its modules."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def is_checkpoint(path: PathLike) -> bool:
    try:
        with safe_open(Path(path).expanduser(), "pt") as file:
            return KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False
