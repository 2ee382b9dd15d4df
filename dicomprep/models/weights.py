"""Getting pretrained weights, with what their publisher says of their network and its input."""

import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torchvision import models

from dicomprep.errors import DicomprepError, SettingError, cause, suggest

DEFAULT_WEIGHTS = "timm/resnet18.a1_in1k"
_FILE = "model.safetensors"

State = Mapping[str, torch.Tensor]
#: A config.json of timm or of transformers, with the preprocessor's config merged in.
Config = dict[str, Any]


class Weights(NamedTuple):
    state: State
    config: Config


def torchvision_names() -> list[str]:
    return models.list_models(models)


def fetch(name: str) -> Weights:
    """From a file, a folder as the hub has them, a name of torchvision's, or a name on the Hugging Face hub."""
    path = Path(name).expanduser()
    path = path / _FILE if (path / _FILE).is_file() else path
    on_the_hub = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", name) and path.suffix not in (
        ".safetensors",
        ".pt",
        ".pth",
        ".bin",
    )
    if not path.is_file() and name not in torchvision_names() and not on_the_hub:
        raise SettingError(
            f"The weights {name!r} are neither a file, a Hugging Face name such as {DEFAULT_WEIGHTS}, nor one of "
            f"torchvision's. {suggest(name, torchvision_names())}"
        )
    try:
        if path.is_file():
            return Weights(_read(path), _config_beside(path))
        if name in torchvision_names():
            chosen = models.get_model_weights(name)["DEFAULT"]
            steps = chosen.transforms()
            about = {"mean": steps.mean, "std": steps.std, "input_size": [3, *steps.crop_size * 2][:3]}
            return Weights(
                chosen.get_state_dict(progress=False, weights_only=True), {"torchvision": name, "pretrained_cfg": about}
            )
        return Weights(load_file(_download(name, _FILE)), _hub_config(name))
    except Exception as error:  # the hub, the network and both formats each have their own
        raise DicomprepError(
            f"Can't get the weights {name}: {cause(error)[:200]}. Check the name and the network, or give a local "
            ".safetensors file."
        ) from error


def _read(path: Path) -> State:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    # torch's own format is read as torchvision reads its downloads: tensors only, and no code.
    state = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    return dict(state.get("state_dict", state))


def _config_beside(path: Path) -> Config:
    files = [path.with_name(name) for name in ("preprocessor_config.json", "config.json")]
    own = [file for file in files if file.is_file() and path.name in (_FILE, "pytorch_model.bin")]
    return {key: value for file in own for key, value in json.loads(file.read_bytes()).items()}


def _download(name: str, file: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file)
    return cached if isinstance(cached, str) else hf_hub_download(name, file)


def _hub_config(name: str) -> Config:
    """Weights that were downloaded without their config still load offline. timm's names tell their networks."""
    config: Config = {}
    try:
        config = json.loads(Path(_download(name, "config.json")).read_bytes())
        if "model_type" in config:
            config = json.loads(Path(_download(name, "preprocessor_config.json")).read_bytes()) | config
    except OSError as error:
        if name.startswith("timm/") and not config:
            return {"architecture": name.removeprefix("timm/").partition(".")[0]}
        warnings.warn(
            f"The config of {name} can't be had ({cause(error)[:100]}), so the usual one is assumed.", stacklevel=5
        )
    return config
