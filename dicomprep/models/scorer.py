"""How a classifier scores: from sources to samples, through each network and flip, to one result for each sample."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from dicomprep.arrays import Int64s, Rows
from dicomprep.batches.groups import Groups
from dicomprep.batches.samplers import Slices
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.conditions import Texts, Where
from dicomprep.cache.levels import parse_level
from dicomprep.cache.reader import Cache
from dicomprep.checks import one_of
from dicomprep.errors import DicomprepError, NothingToPredict, SettingError, cause
from dicomprep.models import inputs, running
from dicomprep.models.calibration import Calibration, as_scores
from dicomprep.models.inputs import Inputs
from dicomprep.models.left_out import LeftOut
from dicomprep.models.obstacles import NOT_A_NUMBER, Units, usable_rows, without_obstacles
from dicomprep.models.population import Population
from dicomprep.models.predictions import Predictions, renumbered
from dicomprep.models.running import Flip
from dicomprep.models.sample_batches import SampleBatch, SampleBatches
from dicomprep.pipeline.selection import Selection
from dicomprep.quality.decisions import REDUCTIONS, DecisionRule, check_name
from dicomprep.recipe import Recipe


class SampleLogits(NamedTuple):
    """The uncalibrated logits of the samples that could be scored."""

    inputs: Inputs  #: whose `rows` are those of these samples
    owners: Int64s  #: for each of those rows, its sample's line of `logits`
    logits: Tensor
    repeats: Rows  #: the rows that belong to a sample, but whose slot a later image has taken
    levels: list[Units]  #: what a sample is, if it isn't one image; and then any pool


class Scorer(NamedTuple):
    """A `Classifier`'s parts at one moment, with the steps that its methods, the commands and `evaluate` share."""

    model: nn.Module  #: one network, or a list of them
    transform: BatchTransform
    recipe: Recipe
    names: list[str]
    kind: str
    sample: Slices | Groups | None
    population: Population
    calibration: Calibration | None
    scores_each_image: bool  #: the network gives (B, N, names) for a batch of groups

    @property
    def needs_whole_stacks(self) -> bool:
        """Whether an image's input depends on the rest of its stack."""
        has_slabs = isinstance(self.sample, Slices) and self.sample.slab > 1
        return bool(self.transform.zscore or self.transform.slices or self.recipe.scope == "series" or has_slabs)

    def rule(self, positive: str | None = None) -> DecisionRule:
        """How the scores become predictions."""
        thresholds = self.calibration.thresholds if self.calibration else {}
        return DecisionRule(self.names, self.kind, thresholds, positive and check_name(positive, self.names))

    def flips(self, tta: bool | None) -> list[Flip]:
        """The mirrorings that scores are averaged over. Without `tta`, the calibration says whether there are any."""
        is_on = bool(self.calibration and self.calibration.tta) if tta is None else tta
        return running.mirrorings(running.flips_of(self.transform) if is_on else ())

    def logits(self, images: Tensor, present: Tensor | None, flips: list[Flip]) -> Tensor:
        """The logits of the mean probability over all networks and flips; or for numbers, the mean output."""
        networks = running.as_networks(self.model)
        outputs = [output for _, output in running.each_output(networks, flips, images, present)]
        if len(outputs) == 1:
            return outputs[0]
        logits = torch.stack([output.float() for output in outputs])
        logits = logits if self.scores_each_image else logits.reshape(*logits.shape[:2], -1)
        if self.kind == "classes":
            return logits.log_softmax(-1).logsumexp(0) - math.log(len(outputs))
        if self.kind == "multilabel":
            return F.logsigmoid(logits).logsumexp(0) - F.logsigmoid(-logits).logsumexp(0)
        return logits.mean(0)

    @contextmanager
    def predicting(
        self,
        images: inputs.Images,
        left_out: LeftOut,
        rule: DecisionRule,
        *,
        pool: str | None = None,
        reduce: str = "mean",
        **settings: Any,
    ) -> Iterator[Predictions]:
        """Yield the results for some images, while their cache lasts. The settings are `Classifier.predict`'s."""
        pool = None if pool is None else parse_level(pool)
        reduce = one_of("reduce", reduce, REDUCTIONS)
        with self.scoring(images, left_out, pool=pool, **settings) as (opened, owners, logits, repeats, levels):
            scores = as_scores(logits, self.kind, self.calibration)
            units = levels[0] if self.sample and not self.scores_each_image else None
            found = Predictions(opened, rule, owners, repeats, scores, rule.calls(scores), units)
            yield found.pooled(levels[-1], reduce) if pool else found

    @contextmanager
    def scoring(
        self,
        images: inputs.Images,
        left_out: LeftOut,
        rows: ArrayLike | None = None,
        batch_size: int | None = None,
        pool: str | None = None,
        tta: bool | None = None,
        modality: Texts = (),
        where: Where = (),
        allow: Where = (),
        only: Callable[[Cache, Rows], Rows] | None = None,
        **options: Any,
    ) -> Iterator[SampleLogits]:
        """Yield the logits of some images' samples, while their cache lasts. Raises if none can be scored.

        `only` chooses among the rows, once it is known which are for the model.
        """
        transform = self.transform
        filters = Selection.parse(modality=modality, where=where).conditions
        if isinstance(self.sample, Groups):
            options["tags"] = self.sample.tags
        options["whole_stacks"] = self.needs_whole_stacks
        with inputs.opened(
            images, self.recipe, self.population.replacing(allow), left_out, rows, filters, **options
        ) as opened:
            cache = opened.cache
            transform.check_predicting_on(cache)
            opened = opened._replace(rows=only(cache, opened.rows)) if only else opened
            _check_some(opened.rows, left_out)
            rows, levels = usable_rows(opened, transform, self.sample, pool, left_out)
            _check_some(rows, left_out)
            line_of_row, logits, shown = self._run(cache, rows, levels, batch_size, tta)
            reasons = ["a repeated view" if line < 0 else None for line in line_of_row[rows]]
            rows = inputs.without_images(cache, rows, reasons, left_out)
            is_sound = np.isfinite(as_scores(logits, self.kind, self.calibration)).all(axis=1)
            is_sound &= logits.amax(1).isfinite().numpy()
            obstacles = dict.fromkeys(rows[~is_sound[line_of_row[rows]]].tolist(), NOT_A_NUMBER)
            rows = without_obstacles(cache, rows, obstacles, levels, left_out)
            _check_some(rows, left_out)
            owners = renumbered(line_of_row[rows])
            firsts = rows[np.unique(owners, return_index=True)[1]]
            repeats = np.setdiff1d(rows, shown) if isinstance(self.sample, Groups) else rows[:0]
            yield SampleLogits(opened._replace(rows=rows), owners, logits[line_of_row[firsts]], repeats, levels)

    def _run(
        self, cache: Cache, rows: Rows, levels: list[Units], batch_size: int | None, tta: bool | None
    ) -> tuple[Int64s, Tensor, Rows]:
        """Run the networks on the samples of some rows.

        Returns:
            For each row of the cache, its line of the logits or -1; the logits; and the rows that were shown.
        """
        batches = SampleBatches(cache, rows, self.transform, self.sample, levels, self.model, batch_size)
        flips = self.flips(tta)
        logits = []
        numbers = []
        shown = []
        with running.evaluating(self.model):
            for batch in batches:
                logits.append(self._logits_of_batch(batch, flips))
                numbers.append(batch.numbers)
                shown.append(batch.rows.ravel())
        shown_rows = np.concatenate(shown)
        line_of_row = np.full(len(cache) + 1, -1)  # the last is for an empty slot
        if self.scores_each_image:
            line_of_row[shown_rows] = np.arange(len(shown_rows))
        else:
            line_of_row[rows] = np.concatenate(numbers).argsort()[batches.owners]
        return line_of_row, torch.cat(logits), shown_rows

    def _logits_of_batch(self, batch: SampleBatch, flips: list[Flip]) -> Tensor:
        """The logits of a batch on the CPU, with a line for each sample, or for each of their images."""
        shape = tuple(batch.images.shape)
        try:
            logits = self.logits(batch.images, batch.present, flips)
        except (torch.OutOfMemoryError, DicomprepError):
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            raise SettingError(f"The model fails on a batch of {shape}: {cause(error)}.") from error
        lines = batch.rows.shape if self.scores_each_image else shape[:1]
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        if found[: len(lines)] != lines or logits.numel() != math.prod(lines) * len(self.names):
            raise SettingError(f"The model gives {found} for {shape}, and not {(*lines, len(self.names))}.")
        return logits.reshape(-1, len(self.names)).float().cpu()


def _check_some(rows: Rows, left_out: LeftOut) -> None:
    if not rows.size:
        raise NothingToPredict(f"There is no image to predict on. {left_out.in_short()}".strip())
