"""Fetching pretrained weights, with their publisher's config of the network and its input."""

import json
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torchvision import models

from dicomprep.checks import suggest
from dicomprep.errors import DicomprepError, SettingError, cause

DEFAULT_WEIGHTS = "timm/resnet18.a1_in1k"
_FILE = "model.safetensors"
_CONFIG = "config.json"
_PROCESSOR = "preprocessor_config.json"

State = Mapping[str, torch.Tensor]
#: A config.json of timm or of transformers.
Config = dict[str, Any]


class Weights(NamedTuple):
    state: State
    config: Config
    processor: Config = {}  #: the preprocessor_config.json of transformers


def torchvision_names() -> list[str]:
    return models.list_models(models)


def fetch(name: str) -> Weights:
    """Fetch weights from a file, a folder in the hub's layout, a torchvision name, or a Hugging Face Hub name."""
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
            return Weights(_read(path), *(_config_beside(path, file) for file in (_CONFIG, _PROCESSOR)))
        if name in torchvision_names():
            chosen = models.get_model_weights(name)["DEFAULT"]
            steps = chosen.transforms()
            about = {"mean": steps.mean, "std": steps.std, "input_size": [3, *steps.crop_size * 2][:3]}
            return Weights(
                chosen.get_state_dict(progress=False, weights_only=True), {"torchvision": name, "pretrained_cfg": about}
            )
        state = load_file(_download(name, _FILE))
        config = _hub_config(name)
        return Weights(state, config, _hub_json(name, _PROCESSOR) if "model_type" in config else {})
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


def _config_beside(path: Path, name: str) -> Config:
    file = path.with_name(name)
    return json.loads(file.read_bytes()) if path.name in (_FILE, "pytorch_model.bin") and file.is_file() else {}


def _download(name: str, file: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file)
    return cached if isinstance(cached, str) else hf_hub_download(name, file)


def _hub_json(name: str, file: str) -> Config:
    """A config on the hub; empty if the model has none. Raises `OSError` if that can't be found out."""
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return json.loads(Path(_download(name, file)).read_bytes())
    except (LocalEntryNotFoundError, ConnectionError) as error:
        raise OSError(f"its {file} is neither in the hub's cache nor to be downloaded") from error
    except EntryNotFoundError:
        return {}


def _hub_config(name: str) -> Config:
    """Fetch a model's config from the hub. Offline, that of a timm model comes from timm's built-in table."""
    try:
        return _hub_json(name, _CONFIG)
    except OSError:
        if not name.startswith("timm/"):
            raise
        tagged = name.removeprefix("timm/")
        config: Config = {"architecture": tagged.partition(".")[0]}
        if not find_spec("timm"):  # a plain ResNet loads all the same, with no word on its input
            return config
        import timm

        known = "." in tagged and timm.is_model_pretrained(tagged) and timm.get_pretrained_cfg(tagged)
        if not known:
            raise
        return config | {"pretrained_cfg": known.to_dict()}
