"""torchvision's ResNets, with weights from torchvision, Hugging Face or a file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torchvision import models

from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, cause, suggest, whole

DEFAULT_WEIGHTS = "timm/resnet18.a1_in1k"
#: By the blocks in the third stage, and whether they are bottlenecks.
_DEPTHS = {(2, False): 18, (6, False): 34, (6, True): 50, (23, True): 101, (36, True): 152}
ARCHITECTURES = [f"resnet{depth}" for depth in _DEPTHS.values()]

State = Mapping[str, torch.Tensor]


def load_resnet(
    weights: PathLike = DEFAULT_WEIGHTS, outputs: int | None = None, channels: int | None = None
) -> models.ResNet:
    """A pretrained ResNet in evaluation mode. It never falls back on random weights.

    >>> model = dp.load_resnet("timm/resnet50.a1_in1k", outputs=3)

    Args:
        weights: "resnet18" to "resnet152" for torchvision's own; a Hugging Face name; or a `.safetensors` file.
        outputs: Replace the last layer by a fresh one of this many outputs.
        channels: Adapt the first layer to this many input channels. An image repeated in all of them gives
            what it gave in three.
    """
    model = from_state(_fetch(os.fspath(weights)), weights)
    if outputs is not None:
        model.fc = torch.nn.Linear(model.fc.in_features, whole("outputs", outputs))
    if channels is not None and whole("channels", channels) != model.conv1.in_channels:
        grey = model.conv1.weight.detach().sum(dim=1, keepdim=True)
        model.conv1.weight = torch.nn.Parameter(grey.repeat(1, channels, 1, 1) / channels)
        model.conv1.in_channels = channels
    return model.eval()


def from_state(state: State, origin: object) -> models.ResNet:
    """The ResNet that these weights belong to. Its depth, input channels and outputs follow from them."""
    state = {_torchvision_name(name): tensor for name, tensor in state.items()}
    blocks = {name.split(".")[1] for name in state if name.startswith("layer3.")}
    try:
        depth = _DEPTHS[len(blocks), "layer1.0.conv3.weight" in state]
        with torch.device("meta"):  # no random weights are drawn, only to be replaced
            model = models.get_model(f"resnet{depth}", num_classes=len(state["fc.weight"]))
            model.conv1 = torch.nn.Conv2d(state["conv1.weight"].shape[1], 64, 7, stride=2, padding=3, bias=False)
        model.to_empty(device="cpu")
        counters = {name: torch.tensor(0) for name in model.state_dict() if name.endswith("num_batches_tracked")}
        model.load_state_dict(counters | state)
    except (LookupError, RuntimeError) as error:
        raise DicomprepError(
            f"{origin} doesn't hold the weights of a plain ResNet-18, -34, -50, -101 or -152."
        ) from error
    return model.eval()


def _fetch(name: str) -> State:
    path = Path(name).expanduser()
    on_the_hub = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", name) and path.suffix not in (
        ".safetensors",
        ".pt",
        ".pth",
        ".bin",
    )
    if not path.is_file() and name not in ARCHITECTURES and not on_the_hub:
        raise SettingError(
            f"The weights {name!r} are neither a file, a Hugging Face name such as {DEFAULT_WEIGHTS}, nor one of "
            f"torchvision's. {suggest(name, ARCHITECTURES)}"
        )
    try:
        if path.is_file():
            with path.open("rb") as file:
                is_safetensors = file.read(9)[8:] == b"{"
            # torch's own format is read as torchvision reads its downloads: tensors only, and no code.
            state = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
            return dict(state.get("state_dict", state))
        if name in ARCHITECTURES:
            return models.get_model_weights(name)["DEFAULT"].get_state_dict(progress=False, weights_only=True)
        return load_file(_download(name))
    except Exception as error:  # the hub, the network and both formats each have their own
        raise DicomprepError(
            f"Can't get the weights {name}: {cause(error)[:200]}. Check the name and the network, or give a local "
            ".safetensors file."
        ) from error


def _download(name: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, "model.safetensors")
    return cached if isinstance(cached, str) else hf_hub_download(name, "model.safetensors")


def _torchvision_name(name: str) -> str:
    """Also for weights saved from DataParallel, torch.compile or the transformers library."""
    name = re.sub(r"^((module|_orig_mod)\.)+", "", name)
    if not name.startswith(("resnet.", "classifier.1.")):
        return name
    name = name.replace("classifier.1.", "fc.").replace("resnet.embedder.embedder.", "layer.0.")
    name = re.sub(r"resnet\.encoder\.stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}", name)
    name = name.replace("shortcut.convolution", "downsample.0").replace("shortcut.normalization", "downsample.1")
    return re.sub(r"layer\.(\d)\.(\w+)", lambda m: f"{'conv' if m[2] == 'convolution' else 'bn'}{int(m[1]) + 1}", name)
