"""Write a checkpoint as .onnx, as .pt2 (torch.export), or as slim .safetensors weights."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rdnet_mm.cli.common import positive
from rdnet_mm.cli.models import Model, add_model_arguments
from rdnet_mm.compat.packages import require_extra
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import Outputs, add_overwrite_argument


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser, '--out FILE')
    add, add_part = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add('--out', type=Path, required=True, metavar='FILE', help='its suffix chooses the format')
    add_part('--features', action='store_true', help="export the neck's feature maps, with no head")
    add_part('--backbone-only', action='store_true', help="export only the backbone's feature maps")
    add('--shape', nargs=2, type=positive, metavar=('H', 'W'), help='the size to trace at')
    add('--half', action='store_true', help='make the weights and convs of an .onnx file float16')
    add('--layout', choices=['ours', 'timm'], default='ours', help='of .safetensors weights')
    add_overwrite_argument(parser)


def run(args: Namespace) -> None:
    out = args.out
    named, rest = Model.split([args.first, args.second], args.cfg_options)
    if rest:
        raise UserError(f'{named.source} is not a config, so {rest[0]} cannot follow it.')
    _check_flags(args)
    if out.suffix == '.onnx':
        require_extra('onnx', 'onnx', 'onnxruntime', 'onnxscript')
    cfg = named.cfg
    from rdnet_mm.cfg.inputs import config_inputs
    from rdnet_mm.engine.build import trained_model
    from rdnet_mm.engine.export.graphs import GraphOptions, export_graph
    from rdnet_mm.engine.export.metadata import describe
    from rdnet_mm.engine.export.weights import export_weights

    inputs = config_inputs(cfg, named.source)
    with Outputs('export', files=[out], inputs=inputs, overwrite=args.overwrite):
        model = trained_model(cfg, named.source)
        metadata = describe(cfg, model)
        out.parent.mkdir(parents=True, exist_ok=True)
        if out.suffix == '.safetensors':
            report = export_weights(cfg, model, metadata, out, for_timm=args.layout == 'timm')
        else:
            options = GraphOptions(args.shape, args.half, args.features, args.backbone_only)
            report = export_graph(cfg, model, metadata, out, options)
    print(f'Wrote {out}. {report}')


def _check_flags(args: Namespace) -> None:
    graphs = '.onnx', '.pt2'
    if args.out.suffix not in (*graphs, '.safetensors'):
        raise UserError(f'--out {args.out} must end in .onnx, .pt2 or .safetensors.')
    for flag, given, suffixes in (
        ('--features', args.features, graphs),
        ('--backbone-only', args.backbone_only, graphs),
        ('--shape', args.shape, graphs),
        ('--half', args.half, ['.onnx']),
        ('--layout', args.layout == 'timm', ['.safetensors']),
    ):
        if given and args.out.suffix not in suffixes:
            raise UserError(f'{flag} is for {" and ".join(suffixes)} files, not for {args.out}.')
