"""Bilinear resizing as a matrix product, one axis at a time."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rdnet_mm.ops.dispatch import is_tracing


class Band(NamedTuple):
    """A run of a matrix's rows, cut down to the columns where it is not zero."""

    rows: slice
    columns: slice
    block: Tensor


def resize_matrix(source: int, target: int, align_corners: bool) -> Tensor:
    """The (target, source) matrix that `F.interpolate` applies along one axis, in float64."""
    basis = torch.eye(source, dtype=torch.float64, device='cpu')[None]
    return F.interpolate(basis, target, mode='linear', align_corners=align_corners)[0].T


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


def resize_taps_reference(x: Tensor, target: int, align_corners: bool) -> Tensor:
    """Resize the three taps of a padded conv along one axis, shift them and add them up.

    Args:
        x: (batch, 3 * source, features). Tap k of position i is row 3 * i + k.

    Returns:
        (batch, target, features).
    """
    taps = x.unflatten(1, (-1, 3)).flatten(2).transpose(1, 2)
    resized = F.interpolate(taps, target, mode='linear', align_corners=align_corners)
    padded = F.pad(resized, (1, 1)).unflatten(1, (3, -1)).transpose(2, 3).to(x.dtype)
    return padded[:, 0, :-2] + padded[:, 1, 1:-1] + padded[:, 2, 2:]


def resize_taps(x: Tensor, target: int, align_corners: bool) -> Tensor:
    """`resize_taps_reference`, as one matrix product."""
    if is_tracing():
        return resize_taps_reference(x, target, align_corners)
    plan = _tap_bands(x.shape[1] // 3, target, align_corners, x.dtype, x.device)
    return _BandedProduct.apply(x, *plan)


@lru_cache(maxsize=256)
def _tap_bands(
    source: int, target: int, align_corners: bool, dtype: torch.dtype, device: torch.device
) -> tuple[list[Band], list[Band]]:
    padded = F.pad(resize_matrix(source, target, align_corners), (0, 0, 1, 1))
    matrix = torch.stack([padded[tap : tap + target] for tap in range(3)], dim=2).flatten(1)
    # A CPU pays for the zeros that it multiplies, a GPU for each launch.
    height = 32 if device.type == 'cpu' else 512
    return bands(matrix, height, dtype, device), bands(matrix.T, height, dtype, device)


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
