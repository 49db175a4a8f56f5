"""Measure parameters, MACs, latency and peak memory for one image, or time an export."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rdnet_mm.cli.common import CONFIG_HELP, add_cfg_options_argument, load_config, positive
from rdnet_mm.cli.models import Model, names_config
from rdnet_mm.compat.packages import require_extra
from rdnet_mm.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add('model', metavar='CONFIG|MODEL', help=f'{CONFIG_HELP}; or a checkpoint or exported file')
    add_cfg_options_argument(parser)
    add('--shape', nargs=2, type=positive, metavar=('H', 'W'), help="default: the papers' size")
    add('--repeats', type=positive, default=5, metavar='N', help='timed runs (default: 5)')


def run(args: Namespace) -> None:
    exported = Path(args.model).suffix in ('.onnx', '.pt2')
    for name, value in (_exported(args) if exported else _model(args)).items():
        print(f'{name:19}{value}')


def _exported(args: Namespace) -> dict[str, str]:
    path = Path(args.model)
    if path.suffix == '.onnx':
        require_extra('onnx', 'onnxruntime')
    import torch

    from rdnet_mm.analysis import cost
    from rdnet_mm.analysis.exported import load_exported

    if not path.is_file():
        raise UserError(f'There is no file at {path}.')
    try:
        run, metadata = load_exported(path, path.suffix)
    except Exception as error:  # each runtime fails in its own way
        raise UserError(f'Cannot read {path}: {str(error).strip().splitlines()[0]}') from error
    if not metadata:
        raise UserError(f'{path} is not a file that `rdnet-mm export` wrote.')
    channels, *traced = metadata['shape']
    shape, cpu = args.shape or traced, torch.device('cpu')
    if shape != traced and not metadata['dynamic_size']:
        raise UserError(f'{path} takes only --shape {traced[0]} {traced[1]}.')
    images = torch.randn(1, channels, *shape)
    (seconds,) = cost.median_seconds([lambda: run(images)], cpu, args.repeats)
    return {
        'Input': f'{shape[0]}×{shape[1]}, float32, on {cost.hardware(cpu)}',
        'Latency': f'{seconds * 1e3:,.1f} ms (median of {args.repeats})',
    }


def _model(args: Namespace) -> dict[str, str]:
    name, options = args.model, args.cfg_options
    cfg = load_config(name, options) if names_config(name) else Model(name, None, options).cfg
    import torch
    from mmengine.device import get_device

    from rdnet_mm.analysis import cost
    from rdnet_mm.engine.build import model_of, with_stock_parts
    from rdnet_mm.experiments.profile import forward_pass
    from rdnet_mm.tasks import task_of

    shape = tuple(args.shape) if args.shape else task_of(cfg).paper_shape(cfg)
    device = torch.device(get_device())
    model = model_of(cfg).to(device)
    forward = forward_pass(cfg, model, shape)
    stock = forward_pass(cfg, model_of(with_stock_parts(cfg)).to(device), shape)
    (seconds,) = cost.median_seconds([forward], device, args.repeats)
    return {
        'Input': f'{shape[0]}×{shape[1]}, float32, on {cost.hardware(device)}',
        'Parameters': f'{sum(p.numel() for p in model.parameters()):,}',
        'MACs, stock maths': f'{cost.macs(stock) / 1e9:,.2f} G (what papers count)',
        'MACs, ours': f'{cost.macs(forward) / 1e9:,.2f} G',
        'Latency': f'{seconds * 1e3:,.1f} ms (median of {args.repeats})',
        'Peak memory': f'{cost.peak_bytes(forward, device) / 2**20:,.0f} MiB above the weights',
    }
