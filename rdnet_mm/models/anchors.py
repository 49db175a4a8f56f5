"""An `AnchorGenerator`'s anchors, kept on the device from step to step."""

from collections.abc import Sequence

import torch
from mmdet.models.task_modules import AnchorGenerator
from torch import Tensor


class AnchorCache:
    """Caches each level's largest grid so far. A smaller feature map uses its top left corner."""

    def __init__(self, generator: AnchorGenerator) -> None:
        self.generator = generator
        self._grids: dict[int, Tensor] = {}

    def __call__(self, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The (K, 4) anchors of all the (N, C, H, W) maps, and the (K, 2) origins of their cells.

        mmdet calls an anchor valid if that origin lies within the padded image.
        """
        grids = [self._grid(level, x) for level, x in enumerate(levels)]
        table = torch.cat([grid.flatten(0, 2) for grid in grids])
        return table[:, :4].contiguous(), table[:, 4:]

    def _grid(self, level: int, x: Tensor) -> Tensor:
        (height, width), device, grid = x.shape[2:], x.device, self._grids.get(level)
        held = grid.shape[:2] if grid is not None and grid.device == device else (0, 0)
        if height > held[0] or width > held[1]:
            size = max(height, held[0]), max(width, held[1])
            anchors = self.generator.single_level_grid_priors(size, level, device=device)
            anchors = anchors.view(*size, -1, 4)
            axes = (
                torch.arange(count, device=device) * stride
                for count, stride in zip(size[::-1], self.generator.strides[level], strict=True)
            )
            origins = torch.stack(torch.meshgrid(*axes, indexing='xy'), dim=-1).to(anchors)
            origins = origins[:, :, None].expand_as(anchors[..., :2])
            self._grids[level] = torch.cat([anchors, origins], dim=-1)
        return self._grids[level][:height, :width]

    def fits(self, side: int) -> bool:
        """Whether an image with this shorter side is sure to hold a whole anchor."""
        longest = self.generator.base_anchors[0].abs().max().item() * 2
        return side > longest + max(self.generator.strides[0])
