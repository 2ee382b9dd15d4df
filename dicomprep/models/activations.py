"""What turns a network's outputs into probabilities, and whether the network has applied that itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dicomprep.errors import SettingError
from dicomprep.text import plain_name

ACTIVATIONS = ("sigmoid", "softmax", "none")
_BACKGROUNDS = ("background", "bg", "normal", "healthy", "none")
#: The functions that move or resample probabilities, and leave them probabilities.
_KEEPING = {
    *("to", "float", "contiguous", "clone", "detach", "clamp", "clip", "getitem", "flip", "pad"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "movedim"),
    *("interpolate", "dropout", "dropout2d", "dropout3d"),
}


class _LastActivation(TorchFunctionMode):
    """Follows the result of the last sigmoid or softmax through the functions that keep it a probability."""

    name: str | None = None
    result: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if name in ("sigmoid", "softmax"):
            self.name = name
            self.result = result
        elif name in _KEEPING and args and args[0] is self.result:
            self.result = result
        elif result is self.result:  # it was changed in place
            self.result = None
        return result


def with_final_activation(network: nn.Module, run: Callable[[], Any]) -> tuple[Any, str | None]:
    """What `run` gets from a network; and whether that has come from a "sigmoid" or a "softmax", or else None."""
    with _LastActivation() as last:
        outputs = run()
    if isinstance(network, torch.jit.ScriptModule):  # its functions can't be followed, but its graph can be read
        graph = network.inlined_graph
        kind = next(graph.outputs()).node().kind().removeprefix("aten::").strip("_")
        return outputs, kind if kind in ("sigmoid", "softmax") else None
    return outputs, last.name if outputs is last.result else None


def is_background(name: str) -> bool:
    """Whether a segmenter's class is called as the background is."""
    return plain_name(name) in _BACKGROUNDS


def by_the_count(outputs: int, names: Sequence[str]) -> str:
    """A segmenter's usual activation: a softmax if it has an output more than names, and else a sigmoid."""
    return "softmax" if outputs > len(names) else "sigmoid"


def settle_activation(stated: str | None, names: Sequence[str], outputs: int, last: str | None) -> str:
    """A segmenter's activation, as it is stated or as the number of outputs tells. Raises where that is in doubt.

    `last` is the activation that the network itself ends in.
    """
    if last and stated != "none":
        raise SettingError(f"The network ends in a {last}, so it gives probabilities already. Pass activation='none'.")
    if not stated and len(names) == outputs > 1 and (background := next(filter(is_background, names), None)):
        raise SettingError(
            f"One name is {background!r}, so the network may have been trained with a softmax. Say which it was, "
            "with activation='softmax' or activation='sigmoid'."
        )
    if "softmax" in (stated, last) and len(names) == outputs and not is_background(names[0]):
        raise SettingError(
            "A softmax's first output is the background. Leave it out of names, or call it 'background'."
        )
    return stated or by_the_count(outputs, names)
