"""Features extractors for Stable-Baselines3 that transform planes, or render views, in front of a network."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from dicomprep.batches.statistics import IMAGENET_MEAN, IMAGENET_STD
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.engine.integers import as_uint16, storage_dtype
from dicomprep.errors import SettingError
from dicomprep.models.load_network import DEFAULT_WEIGHTS, load_resnet
from dicomprep.recipe import parse_view_size
from dicomprep.replay.env.spaces import numbers_in_view
from dicomprep.replay.sb3.packing import holds_planes
from dicomprep.replay.views import render_vectors
from dicomprep.space.boxes import as_floats

Settings = BatchTransform | dict[str, Any] | None


class _Extractor(BaseFeaturesExtractor):
    """Makes model input of the image in an observation. The rest of a `Dict` is flattened and follows its features."""

    def __init__(
        self,
        observation_space: spaces.Space,
        transform: Settings,
        cache: Cache | PathLike | None,
        size: int | Sequence[int] | None,
        key: str | None,
    ) -> None:
        super().__init__(observation_space, 1)
        self._key = _image_key(observation_space, key, cache is not None)
        space: Any = observation_space[self._key] if isinstance(observation_space, spaces.Dict) else observation_space  # type: ignore[index]
        self._cache = None if cache is None else as_cache(cache)
        if self._cache is None:
            if not holds_planes(space) or len(space.shape) > 3:
                raise SettingError(
                    f"Observations must be a Box of uint8 or uint16 planes, or need cache=, not {space}."
                )
            self._size = space.shape[-2:]
            frames = (1, *space.shape)[-3]
        else:
            self._size = self._cache.recipe.shape if size is None else parse_view_size(size)
            self._numbers = _numbers_in_view(space)
            frames = int(np.prod(space.shape)) // self._numbers
        self.transform = _as_transform(transform, frames)
        maker = self.transform.maker()
        per_frame = len(maker.slices or [0])
        of_views = frames * per_frame * maker.channels_each(per_frame, frames)
        self._channels = len(maker.mean) if cache is None else of_views
        self._words = storage_dtype(space.dtype.itemsize)
        self._divided = is_image_space(space)  # then the policy has divided by 255

    def _count_features(self, of_network: int) -> None:
        space = self._observation_space
        others = [part for key, part in space.items() if key != self._key] if isinstance(space, spaces.Dict) else []
        self._features_dim = of_network + sum(map(get_flattened_obs_dim, others))

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """As for any module, except that the `ortho_init` of PPO and A2C leaves the network's weights as they are."""
        return self if getattr(fn, "func", None) is BasePolicy.init_weights else super().apply(fn)

    def _encode(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, observations: Tensor | dict[str, Tensor]) -> Tensor:
        """Make the features of a batch of observations."""
        if isinstance(observations, Tensor):
            return self._encode(self._images(observations))
        others = [part.flatten(1) for key, part in observations.items() if key != self._key]
        return torch.cat([self._encode(self._images(observations[str(self._key)])), *others], dim=1)

    def _images(self, observations: Tensor) -> Tensor:
        if self._cache is not None:
            vectors = as_floats(observations).reshape(len(observations), -1, self._numbers)
            first = vectors.any(axis=2).argmax(axis=1)  # VecFrameStack pads with zeros, for which the first view stands
            shown = np.maximum(np.arange(vectors.shape[1]), first[:, None])
            return render_vectors(
                self.transform.maker(), self._cache, np.take_along_axis(vectors, shown[..., None], 1), self._size, None
            )
        if self._divided and observations.max() > 1:
            raise SettingError(f"{type(self).__name__} needs the policy's normalize_images left at True.")
        integers = (observations * 255 if self._divided else observations).round().int()
        return self.transform(as_uint16(integers.to(self._words)))


class ResNetExtractor(_Extractor):
    """A `BatchTransform` and a pretrained ResNet without its last layer, for planes or views.

    Batch statistics stay as pretrained, so that acting and learning see one function.

    Args:
        observation_space: A space of planes, of views, or a `Dict` with one of them. The policy passes it.
        weights: As for `load_resnet`.
        transform: A `BatchTransform`, or its settings, such as {"size": 224}.
        freeze: Train only the layers that follow.
        cache: The observations are views, of this `Cache` or `Resident` in training. Those of another cache's
            environment are rendered from that cache.
        size: At which views are shown; by default, the planes' size.
        key: The image's key in a `Dict`; by default the one that holds planes, or "view".

    Examples:
        >>> from dicomprep.replay.env import FindTargetEnv
        >>> from stable_baselines3 import DQN
        >>> boxes = dp.join_boxes(cache, "archive/labels.csv", ("x0", "y0", "x1", "y1"))
        >>> settings = {"weights": "timm/resnet18.a1_in1k", "cache": cache, "size": 224}
        >>> policy = {"features_extractor_class": ResNetExtractor, "features_extractor_kwargs": settings}
        >>> agent = DQN("MlpPolicy", FindTargetEnv(cache, boxes, observe="views"), policy_kwargs=policy)
        >>> agent.q_net.features_extractor.features_dim
        512
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        weights: str = DEFAULT_WEIGHTS,
        transform: Settings = None,
        freeze: bool = False,
        *,
        cache: Cache | PathLike | None = None,
        size: int | Sequence[int] | None = None,
        key: str | None = None,
    ) -> None:
        super().__init__(observation_space, transform, cache, size, key)
        if len(self._size) == 3:
            raise SettingError("A ResNet takes 2D images. For 3D patches, use NetworkExtractor.")
        self.resnet = load_resnet(weights, channels=self._channels).requires_grad_(not freeze)
        self._count_features(self.resnet.fc.in_features)
        self.resnet.fc = nn.Identity()

    def train(self, mode: bool = True) -> Self:
        """Set the mode of all but the ResNet."""
        super().train(mode)
        self.resnet.eval()
        return self

    def _encode(self, images: Tensor) -> Tensor:
        return self.resnet(images)


class NetworkExtractor(_Extractor):
    """A `BatchTransform` and a network of your own, for planes, views or volume views.

    Args:
        observation_space: As for `ResNetExtractor`.
        network: Makes the network, given its number of input channels. That takes a batch to (B, features).
        transform: As for `ResNetExtractor`.
        cache: As for `ResNetExtractor`.
        size: As for `ResNetExtractor`, or (D, H, W) for volume views.
        key: As for `ResNetExtractor`.

    Examples:
        >>> from dicomprep.replay.env import VolumeViewSpace
        >>> def network(channels):
        ...     return torch.nn.Sequential(torch.nn.Conv3d(channels, 16, 5, stride=5), torch.nn.Flatten())
        >>> transform = {"windows": ["brain"]}
        >>> NetworkExtractor(VolumeViewSpace(ct), network, transform, cache=ct, size=(10, 10, 10)).features_dim
        128
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        network: Callable[[int], nn.Module],
        transform: Settings = None,
        *,
        cache: Cache | PathLike | None = None,
        size: int | Sequence[int] | None = None,
        key: str | None = None,
    ) -> None:
        super().__init__(observation_space, transform, cache, size, key)
        self.network = network(self._channels)
        shown = self.transform.size or self.transform.crop or self._size[-2:]
        with torch.no_grad():
            features = self.network.eval()(torch.zeros(1, self._channels, *self._size[:-2], *shown))
        self.network.train()
        self._count_features(features.shape[1])

    def _encode(self, images: Tensor) -> Tensor:
        return self.network(images)


def _image_key(space: spaces.Space, key: str | None, of_views: bool) -> str | None:
    if not isinstance(space, spaces.Dict):
        return None
    keys = [key] if key else ["view"] if of_views else [name for name, part in space.items() if holds_planes(part)]
    if len(keys) != 1 or keys[0] not in space.spaces:
        raise SettingError(f"Name the image among the observation's keys {list(space.spaces)} with key=.")
    return keys[0]


def _numbers_in_view(space: spaces.Space) -> int:
    """How many numbers each view of a space has. A user's plain `Box` is taken to hold 2D views."""
    if numbers := numbers_in_view(space):
        return numbers
    if isinstance(space, spaces.Box) and space.dtype == np.float32 and space.low.size % 5 == 0:
        return 5
    raise SettingError(f"With cache=, observations must be of a ViewSpace or a VolumeViewSpace, not {space}.")


def _as_transform(given: Settings, frames: int) -> BatchTransform:
    if isinstance(given, BatchTransform):
        transform = given
    else:  # stacked frames each take a channel
        grey = {"mean": [np.mean(IMAGENET_MEAN)] * frames, "std": np.mean(IMAGENET_STD)}
        settings: dict[str, Any] = ({} if frames in (1, 3) else grey) | (given or {})
        transform = BatchTransform(**settings)
    if transform.augment:
        warnings.warn(
            "The extractor's transform has augment, which would apply to the online network alone, and neither to the "
            "target network nor to acting. It is left out.",
            stacklevel=4,
        )
        transform = copy.deepcopy(transform)
        transform.augment = None
    return transform
