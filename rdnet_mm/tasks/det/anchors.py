"""Size a region proposal network's anchors for a data set's objects."""

from typing import Any

import numpy as np


def fit_anchors(generator: Any, sizes: np.ndarray) -> None:
    """Edit an anchor generator's config, where COCO's anchors would miss many of the objects.

    Args:
        sizes: (K, 2), each object's height and width as the network sees it.
    """
    small, large = np.percentile(np.sqrt(sizes.prod(axis=1)), (25, 95))
    (stock,), finest, coarsest = generator.scales, generator.strides[0], generator.strides[-1]
    # An anchor matches objects of about 0.7 to 1.4 times its side.
    if small < 0.7 * stock * finest:
        scale = round(max(float(small) / finest, 1), 1)
        generator.scales = [scale] if large < 1.4 * scale * coarsest else [scale, stock]
    wide, tall = np.percentile(sizes[:, 0] / sizes[:, 1], (15, 85))
    wider = [round(float(wide), 2) or 0.01] if wide < min(generator.ratios) / 2 else []
    taller = [round(float(tall), 1)] if tall > max(generator.ratios) * 2 else []
    generator.ratios = [*wider, *generator.ratios, *taller]
