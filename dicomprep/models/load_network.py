"""`dp.load_network`: pretrained weights in the network that they were trained in."""

import inspect
import os
import re
from typing import cast

from torch import nn
from torchvision.models import ResNet

from dicomprep.batches.statistics import processor_statistics
from dicomprep.checks import whole
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, cause
from dicomprep.models import named_networks, transformers_models
from dicomprep.models.fetch_weights import DEFAULT_WEIGHTS, Config, State, fetch
from dicomprep.models.named_networks import Architecture, set_channels, unwrapped

#: Options of transformers' ResNet that change the network but not its weights, with their usual values.
_PLAIN_IN_TRANSFORMERS = {"downsample_in_first_stage": False, "downsample_in_bottleneck": False, "hidden_act": "relu"}


def load_network(weights: PathLike, outputs: int | None = None, channels: int | None = None) -> nn.Module:
    """Load a pretrained network, **in evaluation mode**: call `.train()` before training it.

    It never falls back on random weights. Its `pretrained_cfg` has the mean, std and input size of its config, if it
    has one, and `BatchTransform.from_stats` reads that.

    Args:
        weights: A name of torchvision's, such as "densenet121"; a model of timm or of transformers on the Hugging Face
            hub, or a folder with its files; or a file with a plain ResNet's weights. All but plain ResNets need the
            extra `timm` or `transformers`.
        outputs: Replace the last layer by a fresh one of this many outputs.
        channels: Adapt the first layer to this many input channels. An image repeated in all of them gives what it
            gave in three.

    Examples:
        >>> model = dp.load_network("timm/resnet18.a1_in1k", outputs=3)
        >>> model(dp.BatchTransform.from_stats(model)(cache[:2])).shape
        torch.Size([2, 3])
    """
    outputs = None if outputs is None else whole("outputs", outputs)
    state, config, processor = fetch(os.fspath(weights))
    name = config.get("architecture") or config.get("torchvision") or config.get("model_type")
    try:
        if _is_plain_resnet(state, config):
            model = _plain_resnet(state, outputs, weights)
        elif "architecture" in config:
            model = _from_timm(state, config, outputs)
        elif "torchvision" in config:
            model = _from_torchvision(state, config, outputs)
        else:
            model = transformers_models.from_state(state, config, outputs)
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise DicomprepError(f"{weights} doesn't hold the weights of its network, {name}: {cause(error)}.") from error
    if channels is not None:
        set_channels(model, whole("channels", channels))
    if about := _input_of_processor(processor, model) if processor else _input_of(config):
        vars(model)["pretrained_cfg"] = getattr(model, "pretrained_cfg", {}) | about
    return model.eval()


def _is_plain_resnet(state: State, config: Config) -> bool:
    """Whether the network is one of torchvision's ResNets, which needs no extra. Weights without a config must be."""
    if name := config.get("architecture") or config.get("torchvision"):
        return (
            name in named_networks.ARCHITECTURES
            and not config.get("model_args")
            and config.get("global_pool", "avg") == "avg"
        )
    if config.get("model_type") == "resnet":
        usual = all(config.get(option, value) == value for option, value in _PLAIN_IN_TRANSFORMERS.items())
        return usual and "classifier.1.weight" in state and named_networks.depth_of(state) is not None
    return "model_type" not in config


def _input_of(config: Config) -> Config:
    about = config.get("pretrained_cfg", config)
    return {key: about[key] for key in ("mean", "std", "input_size") if key in about}


def _input_of_processor(processor: Config, model: nn.Module) -> Config:
    """Translate the settings of a Hugging Face image processor into the keys of a timm config."""
    about: Config = {}
    if statistics := processor_statistics(processor):
        about["mean"], about["std"] = statistics
    if size := (processor.get("do_center_crop") and processor.get("crop_size")) or processor.get("size"):
        sides = size if isinstance(size, dict) else {"shortest_edge": size}
        side = next(iter(sides.values()))
        about["input_size"] = [3, sides.get("height", side), sides.get("width", side)]
        # Models that learnt a position for each patch offer to interpolate those, and take no other size by default.
        about["fixed_input_size"] = "interpolate_pos_encoding" in inspect.signature(unwrapped(model).forward).parameters
    return about


def _plain_resnet(state: State, outputs: int | None, origin: object) -> nn.Module:
    model = named_networks.from_state(state, origin)
    if outputs is not None:
        model.fc = nn.Linear(model.fc.in_features, outputs)
    return model


def _from_timm(state: State, config: Config, outputs: int | None) -> nn.Module:
    about = config.get("pretrained_cfg", config)
    channels, *size = about.get("input_size", [3])
    options = dict(config.get("model_args", {}))
    if about.get("fixed_input_size"):
        options["pretrained_cfg_overlay"] = {"input_size": (channels, *size)}
    if config.get("global_pool"):
        options["global_pool"] = config["global_pool"]
    architecture = Architecture("timm", config["architecture"], options, channels)
    model = architecture.with_state(state, config.get("num_classes", about.get("num_classes", 1000)))
    for name in ("mean", "std"):  # timm has filled in those of the architecture's default weights
        vars(model)["pretrained_cfg"].pop(name, None)
    if outputs is not None:
        model.reset_classifier(outputs)  # type: ignore[operator]
    return model


def _from_torchvision(state: State, config: Config, outputs: int | None) -> nn.Module:
    name = config["torchvision"]
    options = {"transform_input": True, "aux_logits": False} if name in ("googlenet", "inception_v3") else {}
    state = {
        re.sub(r"(norm|conv)\.([12])\.", r"\1\2.", key) if "denselayer" in key else key: value
        for key, value in state.items()
    }
    state = {key: value for key, value in state.items() if not key.lower().startswith("aux")}
    model = Architecture("torchvision", name, options, 3).with_state(state, 1000)
    if outputs is not None:
        place, last = [pair for pair in model.named_modules() if isinstance(pair[1], nn.Linear | nn.Conv2d)][-1]
        width = last.weight.shape[1]
        model.set_submodule(
            place, nn.Linear(width, outputs) if isinstance(last, nn.Linear) else nn.Conv2d(width, outputs, 1)
        )
    return model


def load_resnet(weights: PathLike = DEFAULT_WEIGHTS, outputs: int | None = None, channels: int | None = None) -> ResNet:
    """Load a pretrained ResNet, **in evaluation mode**: call `.train()` before training it.

    This is `load_network` with a ResNet-18 as its default.

    Args:
        weights: "resnet18" to "resnet152" for torchvision's own; a Hugging Face name; or a `.safetensors` file.
        outputs: Replace the last layer by a fresh one of this many outputs.
        channels: Adapt the first layer to this many input channels.

    Examples:
        >>> model = dp.load_resnet("timm/resnet18.a1_in1k", outputs=3).train()
        >>> model.fc.out_features
        3
    """
    return cast(ResNet, load_network(weights, outputs, channels))
