"""`dp.load_resnet`."""

from typing import cast

from torchvision.models import ResNet

from dicomprep.disk import PathLike
from dicomprep.models.networks import load_network
from dicomprep.models.weights import DEFAULT_WEIGHTS


def load_resnet(weights: PathLike = DEFAULT_WEIGHTS, outputs: int | None = None, channels: int | None = None) -> ResNet:
    """Load a pretrained ResNet, **in evaluation mode**: call `.train()` before training it.

    This is `load_network` with a ResNet-18 as its default.

    Args:
        weights: "resnet18" to "resnet152" for torchvision's own; a Hugging Face name; or a `.safetensors` file.
        outputs: Replace the last layer by a fresh one of this many outputs.
        channels: Adapt the first layer to this many input channels.

    Examples:
        >>> model = dp.load_resnet("timm/resnet50.a1_in1k", outputs=3).train()
    """
    return cast(ResNet, load_network(weights, outputs, channels))
