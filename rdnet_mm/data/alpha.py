"""Tell transparency from a band of data, and remove it without losing the picture."""

import numpy as np

from rdnet_mm.data.bands import thinned, white

#: Colours that differ by less than this share of their range look the same.
_FAINT = 0.05


def is_transparency(channel: np.ndarray) -> bool:
    """Whether an (H, W) channel that is tagged as alpha is so, and not a band such as infrared.

    Transparency is the same everywhere, or mostly either clear or opaque.
    """
    values = thinned(channel)
    opaque = (values == white(values.dtype)) | (values == 255)
    is_stencil = opaque.any() and (opaque | (values == 0)).mean() > 0.75
    return bool(is_stencil or values.min() == values.max())


def without_alpha(pixels: np.ndarray) -> np.ndarray:
    """Drop the last channel of (H, W, C) pixels, as stock OpenMMLab does.

    Black ink on a transparent ground would vanish so, since that ground is stored as black too.
    Such a picture is put on a ground that contrasts with it.
    """
    sample = thinned(pixels) / np.float32(full := white(pixels.dtype))
    hidden, shown = sample[sample[..., -1] == 0, :-1], sample[sample[..., -1] > 0, :-1]
    if len(hidden) and len(shown):
        ground = np.median(hidden, axis=0)
        noise, contrast = (abs(part - ground).max(axis=1) for part in (hidden, shown))
        # A cut-out photo has shadows near the ground's colour, but seldom that very colour.
        is_lost = (contrast == 0).mean() > 0.1 or np.median(contrast) < _FAINT
        if is_lost and (noise < _FAINT).mean() > 0.9:
            opacity = pixels[..., -1:] / np.float32(full)
            contrasting = full if ground.mean() < 0.5 else 0
            blended = pixels[..., :-1] * opacity + contrasting * (1 - opacity)
            return (blended.round() if full > 1 else blended).astype(pixels.dtype)
    return pixels[..., :-1]
