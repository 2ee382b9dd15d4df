"""Networks by name: building one of timm, torchvision or transformers, and finding the name of a built one."""

import copy
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torchvision import models

from dicomprep.errors import DicomprepError
from dicomprep.models import transformers_models
from dicomprep.models.fetch_weights import State, torchvision_names

#: The modules of the libraries whose networks have names.
LIBRARIES = ("timm.", "torchvision.", "transformers.")
#: What tells torchvision's networks of one name apart, as attributes and as arguments.
_TORCHVISION_OPTIONS = ("aux_logits", "transform_input", "image_size")
#: By the blocks in the third stage, and whether they are bottlenecks.
_DEPTHS = {(2, False): 18, (6, False): 34, (6, True): 50, (23, True): 101, (36, True): 152}
ARCHITECTURES = [f"resnet{depth}" for depth in _DEPTHS.values()]


class Architecture(NamedTuple):
    """The description of a named network, from which it can be built again."""

    library: str  #: "timm", "torchvision" or "transformers"
    name: str
    options: dict[str, Any]  #: for transformers, the whole config
    channels: int

    def build(self, outputs: int) -> nn.Module:
        """The network with random weights. torch's generator is left as it was."""
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), warnings.catch_warnings(action="ignore"):
            if self.library == "timm":
                if not timm().is_model(self.name):  # other names could make timm fetch something
                    raise DicomprepError(f"timm has no network {self.name!r}. Upgrade timm.")
                options = self.options | {"pretrained": False, "num_classes": outputs, "in_chans": self.channels}
                return timm().create_model(self.name, **options).eval()
            model = models.get_model(self.name, **self.options | {"weights": None, "num_classes": outputs})
            set_channels(model, self.channels)
            return model.eval()

    def with_state(self, state: State, outputs: int) -> nn.Module:
        if self.library == "transformers":
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                return transformers_models.from_state(state, self.options)
        model = self.build(outputs)
        model.load_state_dict(state)
        return model


def timm() -> ModuleType:
    try:
        import timm
    except ImportError as error:
        raise DicomprepError("This network needs timm. Install dicomprep with its timm extra.") from error
    return timm


def first_convolution(model: nn.Module) -> nn.Conv2d | None:
    return next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)


def set_channels(model: nn.Module, channels: int) -> None:
    """Adapt the first layer, so that an image repeated in all channels gives what it gave before."""
    layer = first_convolution(model)
    if layer is not None and layer.in_channels != channels:
        layer.weight = nn.Parameter(layer.weight.detach().sum(dim=1, keepdim=True).repeat(1, channels, 1, 1) / channels)
        layer.in_channels = channels
        for part in (holder for module in model.modules() for holder in (module, getattr(module, "config", None))):
            if type(part).__module__.startswith("transformers.") and hasattr(part, "num_channels"):
                part.num_channels = channels  # type: ignore[union-attr]


def unwrapped(model: nn.Module) -> nn.Module:
    """The network inside the wrappers of torch.compile, of data parallelism and of `load_network`."""
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel, transformers_models.TransformersNetwork
    while isinstance(model, wrappers) or hasattr(model, "_orig_mod"):
        model = next(model.children())
    return model


def on_cpu(model: nn.Module) -> nn.Module:
    """A float32 copy of a network on the CPU, in evaluation mode."""
    return copy.deepcopy(unwrapped(model)).float().cpu().eval()


def candidates(model: nn.Module, channels: int) -> Iterator[Architecture]:
    """The architectures that a network may have been built as, the likeliest first."""
    home = type(model).__module__
    if home.startswith("timm.") and (name := getattr(model, "pretrained_cfg", {}).get("architecture")):
        yield Architecture("timm", name, {}, channels)
        pool = getattr(model, "global_pool", None)
        size = getattr(getattr(model, "patch_embed", None), "img_size", None)
        options = {"global_pool": getattr(pool, "pool_type", pool), "img_size": size}
        options["dynamic_img_size"] = getattr(model, "dynamic_img_size", None) or None
        yield Architecture(
            "timm", name, {k: v for k, v in options.items() if isinstance(v, str | tuple | bool)}, channels
        )
    elif transformers_models.is_transformers(model) and hasattr(model, "config"):
        yield Architecture("transformers", type(model).__name__, transformers_models.config_of(model), channels)
    elif home.startswith("torchvision.models."):
        options = {name: getattr(model, name) for name in _TORCHVISION_OPTIONS if hasattr(model, name)}
        for name in (name for name in torchvision_names() if models.get_model_builder(name).__module__ == home):
            candidate = Architecture("torchvision", name, options, channels)
            if _may_fit(candidate, model):
                yield candidate


def _may_fit(candidate: Architecture, model: nn.Module) -> bool:
    """A quick check whether a network could have an architecture, without allocating weights.

    RegNets can't be built without weights, so they are compared by their number of parameters.
    """
    shapes = [tensor.shape[:1] for tensor in model.state_dict().values()]
    with suppress(RuntimeError, NotImplementedError), torch.device("meta"), warnings.catch_warnings(action="ignore"):
        state = models.get_model(candidate.name, **candidate.options).state_dict()
        pairs = zip(state.values(), shapes, strict=False)
        return len(state) == len(shapes) and all(tensor.shape[:1] in (shape, (1000,)) for tensor, shape in pairs)
    *body, weight, _bias = model.parameters()
    with_usual_head = sum(part.numel() for part in body) + 1000 * (weight.shape[-1] + 1)
    listed = models.get_model_weights(candidate.name)["DEFAULT"].meta["num_params"]
    return math.isclose(with_usual_head, listed, rel_tol=0.01)


def depth_of(state: State) -> int | None:
    """The depth of the ResNet that these weights would belong to, or None if there is no such one."""
    names = set(map(_torchvision_name, state))
    blocks = {name.split(".")[1] for name in names if name.startswith("layer3.")}
    return _DEPTHS.get((len(blocks), "layer1.0.conv3.weight" in names))


def from_state(state: State, origin: object) -> models.ResNet:
    """The ResNet that these weights belong to. Its depth, input channels and outputs follow from them."""
    state = {_torchvision_name(name): tensor for name, tensor in state.items()}
    try:
        with torch.device("meta"):  # no random weights are drawn, only to be replaced
            model = models.get_model(f"resnet{depth_of(state)}", num_classes=len(state["fc.weight"]))
            model.conv1 = torch.nn.Conv2d(state["conv1.weight"].shape[1], 64, 7, stride=2, padding=3, bias=False)
        model.to_empty(device="cpu")
        counters = {name: torch.tensor(0) for name in model.state_dict() if name.endswith("num_batches_tracked")}
        model.load_state_dict(counters | state)
    except (LookupError, RuntimeError, ValueError) as error:
        raise DicomprepError(
            f"{origin} doesn't hold the weights of a plain ResNet-18, -34, -50, -101 or -152."
        ) from error
    return model.eval()


def _torchvision_name(name: str) -> str:
    """A weight's name in torchvision, also if DataParallel, torch.compile or transformers saved it."""
    name = re.sub(r"^((module|_orig_mod)\.)+", "", name)
    if not name.startswith(("resnet.", "classifier.1.")):
        return name
    name = name.replace("classifier.1.", "fc.").replace("resnet.embedder.embedder.", "layer.0.")
    name = re.sub(r"resnet\.encoder\.stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}", name)
    name = name.replace("shortcut.convolution", "downsample.0").replace("shortcut.normalization", "downsample.1")
    return re.sub(r"layer\.(\d)\.(\w+)", lambda m: f"{'conv' if m[2] == 'convolution' else 'bn'}{int(m[1]) + 1}", name)
