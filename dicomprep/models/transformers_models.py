"""The image models of Hugging Face's transformers, as networks that take a batch of images and give a tensor."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from dicomprep import temporary
from dicomprep.errors import DicomprepError
from dicomprep.models.fetch_weights import Config, State

_HEAD = "classifier."
_POOLER = "pooler."
#: The kinds that have neither a pooler nor a class token, and whose heads take the mean over all positions.
_AVERAGED = ("ijepa", "poolformer", "segformer")


class TransformersNetwork(nn.Module):
    """Wraps a transformers model, kept as `model`, to give logits; or without a head, one feature vector per image."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return as_tensor(self.model(images), self.model)


def as_tensor(output: Any, model: nn.Module) -> Any:
    """The logits in a transformers model's output, or else its pooled features. Other outputs pass through."""
    if getattr(output, "logits", None) is not None:
        return output.logits
    if getattr(output, "pooler_output", None) is not None:
        return output.pooler_output.flatten(1)
    if not hasattr(output, "last_hidden_state"):
        return output
    states = output.last_hidden_state
    kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if kind in _AVERAGED:
        return states.mean(dim=(2, 3) if states.ndim == 4 else 1)
    if states.ndim == 3 and any(name.endswith("cls_token") for name, _ in model.named_parameters()):
        return states[:, 0]
    raise DicomprepError(
        f"This {kind} has no head, no pooler and no class token, so it gives no one vector for an image. Load it with "
        "outputs=, or wrap it in a module that pools its last_hidden_state."
    )


def is_transformers(model: nn.Module) -> bool:
    return type(model).__module__.startswith("transformers.")


def has_head(class_name: str) -> bool:
    return "ForImageClassification" in class_name


@contextmanager
def _quiet_transformers() -> Iterator[ModuleType]:
    """Use transformers without its progress bars and its reports on weights, which this module checks itself."""
    try:
        import transformers
    except ImportError as error:
        raise DicomprepError(
            "This network needs transformers. Install dicomprep with its transformers extra."
        ) from error
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def from_state(state: State, config: Config, outputs: int | None = None) -> TransformersNetwork:
    """The model that a config.json names, with its weights; with `outputs`, under a fresh head of so many.

    Only classes that come with the library are built, so no code is fetched.
    """
    settings = {key: value for key, value in config.items() if not key.startswith(("_", "auto_map", "attn_impl"))}
    with _quiet_transformers() as transformers:
        built = transformers.AutoConfig.for_model(**settings)
        if outputs is not None:
            built.num_labels = outputs
            state = {name: tensor for name, tensor in state.items() if not name.startswith(_HEAD)}
        kind = _model_class(transformers, built, outputs is not None)
        model, report = kind.from_pretrained(None, config=built, state_dict=dict(state), output_loading_info=True)
    missing = {name for name in report["missing_keys"] if outputs is None or not name.startswith(_HEAD)}
    if missing and all(name.startswith(_POOLER) for name in missing):  # it was never trained
        model.pooler = None
    elif missing:
        raise ValueError(f"it lacks {min(missing)}")
    return TransformersNetwork(model.float()).eval()


def _model_class(transformers: ModuleType, config: Any, new_head: bool) -> Any:
    classifiers = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    name = (config.architectures or [""])[0]
    if type(config) in classifiers:
        if has_head(name) and not new_head:
            return getattr(transformers, name)
        kind = (classifiers if new_head else transformers.MODEL_MAPPING)[type(config)]
        kind = kind[0] if isinstance(kind, tuple) else kind
        if kind.main_input_name == "pixel_values":
            return kind
    raise ValueError("it is no model that takes images alone and gives classes or features")


def config_of(model: Any) -> Config:
    """The config that builds a model again, without the path that it came from."""
    config = json.loads(model.config.to_json_string(use_diff=False)) | {"architectures": [type(model).__name__]}
    return {key: value for key, value in config.items() if not key.startswith("_")}


def published_state(model: Any) -> dict[str, Tensor]:
    """A model's weights under the names that they have on the hub. Those in memory change between library versions."""
    with _quiet_transformers(), temporary.Folder() as folder:
        model.save_pretrained(folder)
        parts = [load_file(path) for path in folder.glob("*.safetensors")]
        return {name: torch.clone(tensor) for part in parts for name, tensor in part.items()}
