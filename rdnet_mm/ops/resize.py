"""Bilinear resizing as a matrix product, one axis at a time."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rdnet_mm.ops.dispatch import is_compiling


class Band(NamedTuple):
    """A run of a matrix's rows, cut down to the columns where it is not zero."""

    rows: slice
    columns: slice
    block: Tensor


def resize_matrix(
    source: int,
    target: int,
    align_corners: bool,
    device: torch.device | str = 'cpu',
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """The (target, source) matrix that `F.interpolate` applies along one axis.

    Positions are counted in whole fractions of a pixel, so that an exported graph gets them right
    in whatever precision it is run.
    """
    index = torch.arange(target, device=device)[:, None]
    if align_corners:
        pixel, position = index[-1].clamp(min=1), index * (source - 1)
    else:
        pixel, position = 2 * (index[-1] + 1), (2 * index + 1) * source - target
    centres = torch.arange(source, device=device) * pixel
    distance = (torch.minimum(position.clamp(min=0), centres[-1]) - centres).abs()
    return (pixel - distance).clamp(min=0).to(dtype) / pixel.to(dtype)


def bands(matrix: Tensor, height: int, dtype: torch.dtype, device: torch.device) -> list[Band]:
    """Split `matrix` into bands of `height` rows, so that a product costs linear time."""
    result = []
    for top in range(0, len(matrix), height):
        rows = slice(top, top + height)
        used = matrix[rows].any(dim=0).nonzero().flatten().tolist() or [0]
        columns = slice(used[0], used[-1] + 1)
        result.append(Band(rows, columns, matrix[rows, columns].to(device, dtype).contiguous()))
    return result


@lru_cache(maxsize=256)
def resize_bands(
    source: int, target: int, align: bool, height: int, dtype: torch.dtype, device: torch.device
) -> list[Band]:
    return bands(resize_matrix(source, target, align), height, dtype, device)


def resize_taps_reference(x: Tensor, target: int, align_corners: bool, taps: int) -> Tensor:
    """Resize the `taps` of a padded conv along one axis, shift them and add them up.

    With one tap this is a plain resize.

    Args:
        x: (batch, taps * source, features). Tap k of position i is row taps * i + k.

    Returns:
        (batch, target, features).
    """
    by_position = x.unflatten(1, (-1, taps)).flatten(2).transpose(1, 2)
    resized = F.interpolate(by_position, target, mode='linear', align_corners=align_corners)
    padded = F.pad(resized, (taps // 2, taps // 2)).unflatten(1, (taps, -1)).mT.to(x.dtype)
    shifted = [padded[:, tap, tap : tap + target] for tap in range(taps)]
    return sum(shifted[1:], shifted[0])


def resize_taps(
    x: Tensor, target: int, align_corners: bool, taps: int, base: Tensor | None = None
) -> Tensor:
    """`resize_taps_reference` as one matrix product, added to `base`."""
    if x.is_cpu and not is_compiling():
        plan = _tap_bands(x.shape[1] // taps, target, align_corners, taps, x.dtype)
        out = _BandedProduct.apply(x, *plan)
        return out if base is None else out.add_(base)
    make = tap_matrix if is_compiling() else _cached_tap_matrix
    matrix = make(x.shape[1] // taps, target, align_corners, taps, x.dtype, x.device)
    matrices = matrix.expand(x.shape[0], -1, -1)
    return torch.bmm(matrices, x) if base is None else torch.baddbmm(base, matrices, x)


def tap_matrix(
    source: int, target: int, align: bool, taps: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The (target, taps * source) matrix that `resize_taps` applies."""
    matrix = resize_matrix(source, target, align, device, torch.promote_types(dtype, torch.float32))
    padded = F.pad(matrix, (0, 0, taps // 2, taps // 2))
    shifted = [padded[tap : tap + target] for tap in range(taps)]
    return torch.stack(shifted, dim=2).flatten(1).to(dtype)


# A matrix that was made under inference mode could not be saved for a later backward pass.
_cached_tap_matrix = lru_cache(maxsize=256)(torch.inference_mode(False)(tap_matrix))


@lru_cache(maxsize=256)
def _tap_bands(
    source: int, target: int, align_corners: bool, taps: int, dtype: torch.dtype
) -> tuple[list[Band], list[Band]]:
    """The matrix and its transpose in bands, so that a CPU skips most of the zeros."""
    cpu = torch.device('cpu')
    matrix = tap_matrix(source, target, align_corners, taps, torch.float64, cpu)
    return bands(matrix, 32, dtype, cpu), bands(matrix.T, 32, dtype, cpu)


class _BandedProduct(torch.autograd.Function):
    """`matrix @ x`. Left to autograd, each band's slice would get a gradient the size of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: list[Band], transpose: list[Band]) -> Tensor:
        ctx.matrices = transpose, matrix
        out = x.new_empty(len(x), sum(len(band.block) for band in matrix), x.shape[2])
        for rows, columns, block in matrix:
            out[:, rows] = torch.bmm(block.expand(len(x), -1, -1), x[:, columns])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _BandedProduct.apply(grad.contiguous(), *ctx.matrices), None, None
