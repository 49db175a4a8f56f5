"""One form for an image's ground truth or prediction, whatever the task."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rdnet_mm.data.run_lengths import Masks


@dataclass(init=False, eq=False)
class Labels:
    """The ground truth or the prediction for one image. Each task fills only some fields.

    Attributes:
        pixels: (H, W), the class of each pixel. Values past the last class are left undrawn.
        classes: (K,), the class of each instance, or a classifier's top K classes.
        boxes: (K, 4) as left, top, right, bottom.
        run_lengths: The instances' masks in the form in which they are stored.
        scores: (K,).
        probabilities: (classes,) from a classifier, or (classes, H, W) from a segmentor.
    """

    pixels: np.ndarray | None
    classes: np.ndarray | None
    boxes: np.ndarray | None
    run_lengths: Masks | None
    scores: np.ndarray | None
    probabilities: np.ndarray | None

    def __init__(
        self,
        pixels: np.ndarray | None = None,
        classes: np.ndarray | None = None,
        boxes: np.ndarray | None = None,
        masks: np.ndarray | Masks | None = None,
        scores: np.ndarray | None = None,
        probabilities: np.ndarray | None = None,
    ) -> None:
        self.pixels, self.classes, self.boxes, self.scores = pixels, classes, boxes, scores
        self.run_lengths = Masks.of(masks) if isinstance(masks, np.ndarray) else masks
        self.probabilities = probabilities

    @cached_property
    def masks(self) -> np.ndarray | None:
        """(K, H, W) booleans. They are made on first use, since they can take gigabytes."""
        return None if self.run_lengths is None else self.run_lengths.astype(bool)

    def confident(self, min_score: float) -> 'Labels':
        """Without the instances that score below `min_score`."""
        if self.boxes is None or self.classes is None or self.scores is None:
            return self
        kept = self.scores >= min_score
        masks = None if self.run_lengths is None else self.run_lengths[kept]
        return Labels(self.pixels, self.classes[kept], self.boxes[kept], masks, self.scores[kept])
