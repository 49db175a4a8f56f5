"""All that `new` and `swap` do differently for each task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from mmengine.config import Config

from rdnet_mm.data.survey import Survey
from rdnet_mm.data.survey.pixels import PixelStats


@dataclass(frozen=True)
class Inputs:
    """How the images of a data set should reach the network."""

    #: The median short side and the median long side of the training images.
    short: int
    long: int
    #: None for 8-bit photos.
    stats: PixelStats | None = None
    #: Keep the images' scale, by cropping and tiling them instead of resizing them.
    native: bool = False
    #: The side of a crop or the short side of an image, if the user chose it.
    size: int | None = None


@dataclass(frozen=True)
class Choices:
    """The flags of `new` that say how to train. None leaves a choice to the recipe."""

    epochs: int | None = None
    loss: str | None = None
    class_weights: str | None = None
    patience: int | None = None
    tensorboard: bool = False


class Pipelines(NamedTuple):
    """The training and the test pipeline, both without the step that loads the image."""

    train: list[Any]
    test: list[Any]
    #: A phrase such as 'crops of 512×512' for the user.
    summary: str
    #: How many training samples cover one image.
    crops_per_image: float = 1


@dataclass(frozen=True)
class Recipe:
    """How to write a config for one task. `Survey` is what `new` found in the user's folder."""

    #: The stock config that `new` starts from.
    base_config: Callable[[Survey], str]
    #: Fits the config's model and metrics to the data, in place.
    adapt: Callable[[Config, Survey, Inputs], Pipelines]
    #: Fits the heads, the loss and the regularisation to epochs of so many samples, in place, or
    #: refuses a choice that the task does not have. Returns phrases that say what it did.
    fit_training: Callable[[Config, Survey, Choices, int], list[str]]
    dataset_type: str
    #: The schedule aims for this many epochs, with at most `max_batch` images in a step.
    epochs: int
    max_batch: int
    #: The learning rates of the backbone's last block and of the new layers, in a short run.
    short_run_lrs: tuple[float, float]
    #: The metric that picks the best checkpoint. Higher is better.
    best_metric: str
    #: The side of the image that `swap` tries a model on: small, but enough for its deepest layers.
    trial_size: int
    #: The (long side, short side) that larger images are shrunk to, unless they keep their scale.
    #: None if they cannot keep it.
    largest_fit: tuple[float, int] | None = None
    #: More arguments for the training data set.
    train_options: Mapping[str, Any] = field(default_factory=dict)
    #: The argument of the data preprocessor that turns BGR into RGB.
    to_rgb_key: str = 'bgr_to_rgb'
    #: For a task whose head may read one pooled vector. Given the model's config and whether the
    #: old and the new backbone pool, it adds or removes a pooling neck, and says if the head does.
    fit_pooling: Callable[[Any, bool, bool], bool] | None = None
    #: Runs a batch through the parts of a built model that prediction does not reach.
    try_training: Callable[[Any, dict[str, Any]], None] | None = None


def class_weights(counts: Sequence[int]) -> list[float]:
    """Weights in proportion to 1 / sqrt(count), whose mean over the samples is 1.

    No class gets over 10 times the commonest one's weight, or a few wrong labels would dominate.
    """
    weights = np.maximum(counts, max(counts) / 100) ** -0.5
    return [float(f'{w:.3g}') for w in weights / np.average(weights, weights=counts)]


def multiple_of_32(value: float, lowest: int, highest: int) -> int:
    """`value` rounded down to a multiple of 32, then clipped."""
    return int(np.clip(value // 32 * 32, lowest, highest))
