"""Decide from the data how images reach the network: at what scale, and with which bands."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from rdnet_mm.cfg.walk import nodes
from rdnet_mm.data.bands import describe_pixels
from rdnet_mm.data.survey import Survey
from rdnet_mm.data.survey.pixels import PixelStats, measure_pixels
from rdnet_mm.errors import UserError
from rdnet_mm.tasks.recipe import Inputs, Recipe

#: An object under this many pixels across is at the limit of what the networks find.
SMALL_OBJECT = 16
#: Cameras make no image with a longer side than this, but scanners and satellites do.
LARGEST_PHOTO = 12_000


def choose_inputs(
    found: Survey, recipe: Recipe, root: Path, scale: str | None
) -> tuple[Inputs, list[str]]:
    """The `Inputs` for the surveyed data, and lines that tell the user what was chosen and why.

    Args:
        scale: 'fit' or 'native', if the user chose.
    """
    short, long = (int(side) for side in np.median(np.sort(found.sizes, axis=1), axis=0))
    stats = measure_pixels([root / file for file in found.files['train']], short * long)
    lines = _describe_bands(stats) if stats else []
    if recipe.largest_fit is None:
        if scale == 'native':
            raise UserError('--scale native is for segmentation and detection.')
        return Inputs(short, long, stats), lines

    shrink = min(1, recipe.largest_fit[0] / long, recipe.largest_fit[1] / short)
    reason = 'as --scale says' if scale else _sign_of_fixed_scale(found, stats, long, shrink)
    native = scale == 'native' if scale else reason is not None
    if native:
        line = f'native ({reason}). Images keep their scale, and are cropped or tiled.'
    else:
        line = (
            f'fit ({reason or "the data shows no sign of a fixed scale"}). Each image is resized.'
        )
    other = '' if scale else f' `--scale {"fit" if native else "native"}` changes that.'
    return Inputs(short, long, stats, native), [*lines, f'Scale: {line}{other}']


def _sign_of_fixed_scale(
    found: Survey, stats: PixelStats | None, long: int, shrink: float
) -> str | None:
    """Why the images should keep their scale, or None if they can be resized as photos are."""
    sides = np.sqrt(found.all_object_sizes().prod(axis=1))
    typical = float(np.median(sides)) if len(sides) else 0
    if shrink < 0.75 and 0 < typical * shrink < SMALL_OBJECT:
        return f'resizing would shrink objects of {typical:.0f} pixels to {typical * shrink:.0f}'
    if stats and stats.bands.count > 3:
        return f'the images have {stats.bands.count} bands'
    if typical > long / 8:  # as an organ in an X-ray, which is recognised only as a whole
        return None
    suffixes = {Path(file).suffix.lower() for file in found.files['train']}
    is_lossless = suffixes <= {'.png', '.bmp', '.tif', '.tiff'}
    signs = {
        'are not 8-bit photos': stats,
        'are TIFFs': suffixes <= {'.tif', '.tiff'},
        'are larger than photos': long > LARGEST_PHOTO,
        'are square tiles of one size': is_lossless and set(found.sizes) == {(long, long)},
    }
    sign = next((text for text, is_there in signs.items() if is_there), None)
    return sign and f'the images {sign}, and their objects are small'


def _describe_bands(stats: PixelStats) -> list[str]:
    low, high = stats.bands.value_range or (0, 0)
    lines = [
        f'Pixels: {describe_pixels(stats.bands.count, str(stats.bands.dtype))}, from {low:g} to '
        f'{high:g} in {stats.images} images. The network takes every band, normalised by its own '
        'mean and std, and colour augmentation is left out.'
    ]
    for name, values in ('mean', stats.mean), ('std', stats.std):
        lines.append(f'  {name}: {", ".join(f"{value:.5g}" for value in values)}')
    return lines


def loading_step(inputs: Inputs, ignore_exif: bool) -> dict[str, Any]:
    """The first step of every pipeline."""
    step: dict[str, Any] = {'type': 'LoadImageFromFile'}  # mm's inferencers look for this name
    if inputs.stats:
        settings = asdict(inputs.stats.bands)
        step = {'type': 'LoadImage', 'bands': settings.pop('count'), **settings}
    return step | ({'color_type': 'color_ignore_orientation'} if ignore_exif else {})


def take_bands(cfg: Config, recipe: Recipe, stats: PixelStats) -> None:
    """Give the model an input channel for each band, in the file's order, and normalise each."""
    if stats.bands.count != 3:
        cfg.model.backbone.in_channels = stats.bands.count
    for node in nodes([cfg.model.get('data_preprocessor'), cfg.get('data_preprocessor')]):
        if 'mean' in node:
            node.update({'mean': stats.mean, 'std': stats.std, recipe.to_rgb_key: False})
