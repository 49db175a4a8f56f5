"""Measure a model's parameters, MACs, latency and peak memory for one image."""

from argparse import ArgumentParser, Namespace

from rdnet_mm.cli.common import add_config_arguments, load_config, positive


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add('--shape', nargs=2, type=positive, metavar=('H', 'W'), help="default: the papers' size")
    add('--repeats', type=positive, default=5, metavar='N', help='timed passes (default: 5)')


def run(args: Namespace) -> None:
    cfg = load_config(args.config, args.cfg_options)
    import torch
    from mmengine.device import get_device

    from rdnet_mm.analysis import cost
    from rdnet_mm.engine.building import model_of, with_stock_parts
    from rdnet_mm.engine.profiling import forward_pass, usual_shape

    shape = tuple(args.shape) if args.shape else usual_shape(cfg)
    device = torch.device(get_device())
    model = model_of(cfg).to(device)
    forward = forward_pass(cfg, model, shape)
    stock = forward_pass(cfg, model_of(with_stock_parts(cfg)).to(device), shape)
    (seconds,) = cost.median_seconds([forward], device, args.repeats)
    rows = {
        'Input': f'{shape[0]}×{shape[1]}, float32, on {cost.hardware(device)}',
        'Parameters': f'{sum(p.numel() for p in model.parameters()):,}',
        'MACs, stock maths': f'{cost.macs(stock) / 1e9:,.2f} G (what papers count)',
        'MACs, ours': f'{cost.macs(forward) / 1e9:,.2f} G',
        'Latency': f'{seconds * 1e3:,.1f} ms (median of {args.repeats})',
        'Peak memory': f'{cost.peak_bytes(forward, device) / 2**20:,.0f} MiB above the weights',
    }
    for name, value in rows.items():
        print(f'{name:19}{value}')
