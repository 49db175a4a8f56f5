"""`torch.compile` for training, applied block by block and in place.

Each block is a small graph, so the Python between blocks (assigning targets, sampling, logging)
never causes a graph break or a recompilation. No module is wrapped, so the state dict is unchanged.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

import torch
from mmengine.config import Config
from mmengine.logging import print_log
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from rdnet_mm.cfg.walk import plain
from rdnet_mm.errors import UserError
from rdnet_mm.models.wrapped import unwrapped
from rdnet_mm.nn.backbone import Backbone
from rdnet_mm.tasks import find_task


def compile_model(model: nn.Module, cfg: Config) -> None:
    """Compile the blocks of `model`, with the arguments for `torch.compile` in `cfg.compile`."""
    # Before 2.5, a graph keeps the buffers that it was traced with, so under `with_cp` BatchNorm
    # would count each batch twice.
    if torch.__version__ < '2.5':
        raise UserError(
            f'--compile needs torch 2.5 or later, and this is {torch.__version__}. Leave it out.'
        )
    options = plain(cfg.compile) if isinstance(cfg.get('compile'), Mapping) else {}
    # DDP already reduces one block's gradients while the next runs, and need not split the graphs.
    torch._dynamo.config.optimize_ddp = False
    found = dict(blocks(unwrapped(model)))
    task = find_task(cfg)
    for name, block in found.items():
        forward = _compiled_forward(name, options, any_size=bool(task and task.sizes_vary))
        block.forward = MethodType(forward, block)  # a deep copy binds this to the copy
    print_log(f'Compiling {len(found)} blocks, which makes the first steps slow.', 'current')


def blocks(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The parts to compile, by name: those of the backbone, the neck and the dense heads."""
    names = {module: name for name, module in model.named_modules()}
    for name, part in model.named_children():
        # An RoI head samples boxes between its layers, and gets another number of them each step.
        if name in ('backbone', 'neck') or (name.endswith('head') and name != 'roi_head'):
            yield from ((names[block], block) for block in _split(part))


def _split(part: nn.Module) -> list[nn.Module]:
    if isinstance(part, Backbone):
        return [part.stem, *part.blocks, *getattr(part, 'out_norms', {}).values()]
    if isinstance(part, nn.ModuleList):
        return list(part)
    return [getattr(part, 'subnets', part)]  # the loss of an `LCFHead` calls these directly


def _compiled_forward(name: str, options: Mapping[str, Any], any_size: bool) -> Callable[..., Any]:
    """A `forward` method for one block. With `any_size`, its first graph fits every image size."""
    # Dynamo compiles at most eight graphs for one code object. Blocks of different widths that
    # shared one would exceed that limit, so each block gets its own copy.
    own = FunctionType(_eager_forward.__code__.replace(co_name=name), globals())
    compiled = torch.compile(own, **options)

    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # validation then gives exactly what `test` does
            return _eager_forward(block, *args, **kwargs)
        for x in tree_flatten(args)[0]:
            if any_size and isinstance(x, Tensor) and x.ndim == 4:
                torch._dynamo.maybe_mark_dynamic(x, (2, 3))
        return compiled(block, *args, **kwargs)

    return forward


def _eager_forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


@contextmanager
def explained_failures() -> Iterator[None]:
    """Turn a failure of the compiler into an error that says how to train without it."""
    try:
        yield
    except torch._dynamo.exc.TorchDynamoException as error:
        reason = '\n'.join(str(error).strip().partition('\n\n')[0].splitlines()[:4])
        raise UserError(
            f'torch.compile failed: {reason}\nTrain without `--compile`, and without `compile` in '
            'the config. Checkpoints are the same either way, so `--resume` continues this run.'
        ) from error
