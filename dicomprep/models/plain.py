"""torchvision's plain ResNets, which are known by their weights alone."""

import re

import torch
from torchvision import models

from dicomprep.errors import DicomprepError
from dicomprep.models.weights import State

#: By the blocks in the third stage, and whether they are bottlenecks.
_DEPTHS = {(2, False): 18, (6, False): 34, (6, True): 50, (23, True): 101, (36, True): 152}
ARCHITECTURES = [f"resnet{depth}" for depth in _DEPTHS.values()]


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
