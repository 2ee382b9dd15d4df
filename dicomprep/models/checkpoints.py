"""Saving a network to a safetensors file, and making sure that the same network is loaded from it.

Weights don't show a changed stride, dilation or pooling. So networks are compared by their outputs for one input.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
from dicomprep.models import named_networks, transformers_models
from dicomprep.models.fetch_weights import State
from dicomprep.models.named_networks import LIBRARIES, Architecture, candidates, on_cpu, unwrapped
from dicomprep.models.running import Networks, call
from dicomprep.text import count

KEY = "dicomprep"  #: of the file's metadata
PLAIN = "plain"
OWN = "own"
VERSION = 4
SMALL = {2: (64, 64), 3: (32, 32, 32)}  #: by its axes, an input that most networks take
_MOST_OUTPUTS = 4096  # of a map, which is thinned beyond them


class InputForm(NamedTuple):
    """What a network is given for one sample."""

    channels: int
    size: tuple[int, ...]
    image_axis: int | None = None  #: of a batch, where a sample has several images
    images: int = 1

    def shapes(self, samples: int = 1) -> Iterator[tuple[int, ...]]:
        """The shape of a batch of small images, which spares time, and then that of the real ones."""
        for size in (SMALL[len(self.size)], self.size):
            shape = [samples, self.channels, *size]
            if self.image_axis:
                shape.insert(self.image_axis, self.images)
            yield tuple(shape)


class Probe(NamedTuple):
    """A network's outputs for a fixed input."""

    shape: tuple[int, ...]
    outputs: Tensor
    image_axis: int | None = None


def probe(model: nn.Module, form: InputForm) -> Probe | str:
    """Run a network on a fixed input. If it gives no tensor for that, the result is why not."""
    for shape in form.shapes():
        try:
            outputs = run_fixed(model, shape, form.image_axis)
        except Exception as error:  # networks object to an input in every way
            problem = f"for {shape} it fails with: {cause(error)}"
            continue
        if isinstance(outputs, Tensor):
            return Probe(shape, _thinned(outputs), form.image_axis)
        problem = f"it gives a {type(outputs).__name__}"
    return problem


def run_fixed(model: nn.Module, shape: tuple[int, ...], image_axis: int | None = None) -> Tensor:
    """The outputs of a network on the CPU for an input that is always the same."""
    images = torch.arange(torch.Size(shape).numel(), dtype=torch.float64, device="cpu").square().sin().float()
    present = torch.ones(shape[0], shape[image_axis], dtype=torch.bool, device="cpu") if image_axis else None
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        return call(model, images.view(shape), present)


def _thinned(outputs: Tensor) -> Tensor:
    return outputs[..., ::8, ::8] if outputs.ndim > 3 and outputs.numel() > _MOST_OUTPUTS else outputs


def _agrees(model: nn.Module, expected: Probe, within: float = 1e-4) -> bool:
    scale = float(expected.outputs.nan_to_num().abs().max())
    with suppress(Exception):
        outputs = _thinned(run_fixed(model, expected.shape, expected.image_axis))
        return torch.allclose(outputs, expected.outputs, rtol=0, atol=within * scale, equal_nan=True)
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
        if _agrees(named_networks.from_state(state, ""), tried):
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
    models: Sequence[nn.Module], networks: Sequence[Architecture | str], form: InputForm
) -> tuple[State, dict[str, Any]]:
    """The tensors to save, and what the metadata says of their networks. Those of an ensemble are numbered."""
    packed = [_pack_one(model, network, form) for model, network in zip(models, networks, strict=True)]
    if len(packed) == 1:
        return packed[0]
    state = {f"{number}.{name}": tensor for number, (part, _) in enumerate(packed) for name, tensor in part.items()}
    return state, {"ensemble": [about for _, about in packed]}


def _pack_one(model: nn.Module, network: Architecture | str, form: InputForm) -> tuple[State, dict[str, Any]]:
    if isinstance(network, Architecture) and network.library == "transformers":
        return transformers_models.published_state(on_cpu(model)), {"network": network._asdict()}
    state = {name: tensor.detach().cpu() for name, tensor in unwrapped(model).state_dict().items()}
    state = {
        name: (t.float() if t.is_floating_point() else t).clone(memory_format=torch.contiguous_format)
        for name, t in state.items()
    }
    if network == PLAIN:
        return named_networks.from_state(state, "The model").state_dict(), {}
    if isinstance(network, Architecture):
        return state, {"network": network._asdict()}
    about: dict[str, Any] = {"library": OWN, "name": type(unwrapped(model)).__name__}
    if isinstance(tried := try_copy(model, form)[1], Probe):
        about["probe"] = tried._asdict() | {"outputs": tried.outputs.tolist()}
    return state, {"network": about}


def try_copy(model: nn.Module, form: InputForm) -> tuple[nn.Module, Probe | str | None]:
    """A copy on the CPU and its probe; or the network itself and None, if it can't be copied."""
    with suppress(RuntimeError, TypeError):
        model = on_cpu(model)
        return model, probe(model, form)
    return model, None


def unpack(state: State, about: dict[str, Any], given: Networks | None, path: PathLike) -> list[nn.Module]:
    """The networks that `pack` described. Those that are `given` are filled in place of new ones.

    For an ensemble, one module stands for all, and is copied.
    """
    parts = about.get("ensemble", [{}])
    if isinstance(given, list | tuple | nn.ModuleList):
        modules: list[Any] = list(given)
    else:
        modules = [given, *(copy.deepcopy(given) for _ in parts[1:])]
    if len(modules) != len(parts):
        raise SettingError(f"{path} holds {count(len(parts), 'network')}, and model= gives {len(modules)}.")
    if len(parts) == 1:
        return [_unpack_one(state, about, modules[0], path)]
    states: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in state.items():
        number, _, name = key.partition(".")
        states[int(number)][name] = tensor
    return [_unpack_one(states[number], about | part, modules[number], path) for number, part in enumerate(parts)]


def _unpack_one(state: State, about: dict[str, Any], given: nn.Module | None, path: PathLike) -> nn.Module:
    if given is not None and not isinstance(given, nn.Module):
        raise SettingError(f"model must be a torch.nn.Module, not {type(given).__name__}. Call what builds it.")
    network = about.get("network")
    try:
        if given is None and network is None:
            return named_networks.from_state(state, path)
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
    tried = saved and Probe(
        tuple(saved["shape"]), torch.tensor(saved["outputs"], device="cpu"), saved.get("image_axis")
    )
    if tried and not _agrees(given, tried, within=1e-2):
        raise DicomprepError(f"The model takes the weights of {path}, but is another network: its outputs differ.")
    return given


def write(path: PathLike, state: State, about: dict[str, Any]) -> None:
    with replacing(Path(path).expanduser()) as temporary:
        temporary.write_bytes(save(dict(state), {KEY: json.dumps({"version": VERSION} | about)}))


@contextmanager
def reading(path: PathLike, tensors: bool = True) -> Iterator[tuple[State, dict[str, Any]]]:
    """Yield a checkpoint's tensors and metadata. A missing or wrong entry in the block is blamed on the file."""
    try:
        with safe_open(Path(path).expanduser(), "pt") as file:
            if KEY not in (metadata := file.metadata() or {}):
                raise DicomprepError(f"{path} holds weights but no recipe. Save it with dp.Classifier.save.")
            about = json.loads(metadata[KEY])
            check_version(path, about["version"], VERSION)
            yield {name: file.get_tensor(name) for name in file.keys() if tensors}, about  # noqa: SIM118
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DicomprepError(f"Can't load the checkpoint {path}: {cause(error)}.") from error


def metadata_of(path: PathLike) -> dict[str, Any]:
    """What a checkpoint says about its model."""
    with reading(path, tensors=False) as (_, about):
        return about


def is_checkpoint(path: PathLike) -> bool:
    try:
        with safe_open(Path(path).expanduser(), "pt") as file:
            return KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False
