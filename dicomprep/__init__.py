"""From DICOM archives to pretrained image models.

Names are imported on first use, so that the command line starts at once and ingest never loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

_MODULES = {
    "batches.augment": ["Augment"],
    "batches.dataset": ["CacheDataset"],
    "batches.loader": ["Batch", "Loader"],
    "batches.samples.groups": ["Groups"],
    "batches.samples.patches": ["Patches"],
    "batches.samples.slices": ["Slices"],
    "batches.samples.stitcher": ["Stitcher"],
    "batches.transform": ["BatchTransform"],
    "batches.warp": ["Warp"],
    "cache.reader": ["Cache"],
    "cache.resampling": ["Volume"],
    "cache.stacks": ["Stack"],
    "engine.resident": ["Resident"],
    "errors": ["DicomprepError"],
    "export.masks": ["export_masks"],
    "labels.boxes.join": ["join_boxes"],
    "labels.boxes.store": ["Boxes"],
    "labels.join": ["Labels", "join_labels"],
    "labels.masks.join": ["join_masks"],
    "labels.masks.store": ["Masks"],
    "labels.splits": ["kfold", "split"],
    "limits": ["Limits"],
    "models.classifier": ["Classifier"],
    "models.networks": ["load_network"],
    "models.resnet": ["load_resnet"],
    "pipeline.ingest": ["ingest"],
    "pipeline.preprocess": ["preprocess"],
    "pipeline.report": ["Report"],
    "pipeline.verify": ["verify"],
    "pixels.units": ["to_hu", "to_suv"],
    "preview.write": ["write_preview"],
    "recipe": ["Recipe"],
    "replay.batch": ["ReplayBatch"],
    "replay.buffer": ["ReplayBuffer"],
    "replay.observer": ["Observer"],
    "replay.views": ["View"],
    "space.views": ["VolumeView"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

if TYPE_CHECKING:
    from dicomprep.batches.augment import Augment as Augment
    from dicomprep.batches.dataset import CacheDataset as CacheDataset
    from dicomprep.batches.loader import Batch as Batch
    from dicomprep.batches.loader import Loader as Loader
    from dicomprep.batches.samples.groups import Groups as Groups
    from dicomprep.batches.samples.patches import Patches as Patches
    from dicomprep.batches.samples.slices import Slices as Slices
    from dicomprep.batches.samples.stitcher import Stitcher as Stitcher
    from dicomprep.batches.transform import BatchTransform as BatchTransform
    from dicomprep.batches.warp import Warp as Warp
    from dicomprep.cache.reader import Cache as Cache
    from dicomprep.cache.resampling import Volume as Volume
    from dicomprep.cache.stacks import Stack as Stack
    from dicomprep.engine.resident import Resident as Resident
    from dicomprep.errors import DicomprepError as DicomprepError
    from dicomprep.export.masks import export_masks as export_masks
    from dicomprep.labels.boxes.join import join_boxes as join_boxes
    from dicomprep.labels.boxes.store import Boxes as Boxes
    from dicomprep.labels.join import Labels as Labels
    from dicomprep.labels.join import join_labels as join_labels
    from dicomprep.labels.masks.join import join_masks as join_masks
    from dicomprep.labels.masks.store import Masks as Masks
    from dicomprep.labels.splits import kfold as kfold
    from dicomprep.labels.splits import split as split
    from dicomprep.limits import Limits as Limits
    from dicomprep.models.classifier import Classifier as Classifier
    from dicomprep.models.networks import load_network as load_network
    from dicomprep.models.resnet import load_resnet as load_resnet
    from dicomprep.pipeline.ingest import ingest as ingest
    from dicomprep.pipeline.preprocess import preprocess as preprocess
    from dicomprep.pipeline.report import Report as Report
    from dicomprep.pipeline.verify import verify as verify
    from dicomprep.pixels.units import to_hu as to_hu
    from dicomprep.pixels.units import to_suv as to_suv
    from dicomprep.preview.write import write_preview as write_preview
    from dicomprep.recipe import Recipe as Recipe
    from dicomprep.replay.batch import ReplayBatch as ReplayBatch
    from dicomprep.replay.buffer import ReplayBuffer as ReplayBuffer
    from dicomprep.replay.observer import Observer as Observer
    from dicomprep.replay.views import View as View
    from dicomprep.space.views import VolumeView as VolumeView
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'dicomprep' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"dicomprep.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
