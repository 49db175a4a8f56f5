"""Write a checkpoint as .onnx, as .pt2 (torch.export), or as slim .safetensors weights."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rdnet_mm.cli.common import add_checkpoint_arguments, load_config, positive
from rdnet_mm.compat.packages import require_extra
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import Outputs, add_overwrite_argument
from rdnet_mm.tasks import task_of


def add_arguments(parser: ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    add = parser.add_argument
    add('--out', type=Path, required=True, metavar='FILE', help='its suffix chooses the format')
    add('--backbone-only', action='store_true', help="export only the backbone's feature maps")
    add('--shape', nargs=2, type=positive, metavar=('H', 'W'), help='the size to trace at')
    add('--layout', choices=['ours', 'timm'], default='ours', help='of .safetensors weights')
    add_overwrite_argument(parser)


def run(args: Namespace) -> None:
    out, weights = args.out, args.out.suffix == '.safetensors'
    if out.suffix not in ('.onnx', '.pt2', '.safetensors'):
        raise UserError(f'--out {out} must end in .onnx, .pt2 or .safetensors.')
    if (weights and (args.backbone_only or args.shape)) or (not weights and args.layout == 'timm'):
        raise UserError('--layout is for .safetensors; --backbone-only and --shape are for graphs.')
    if out.suffix == '.onnx':
        require_extra('onnx', 'onnx', 'onnxruntime', 'onnxscript')
    cfg = load_config(args.config, args.cfg_options)
    from rdnet_mm.cfg.inputs import config_inputs
    from rdnet_mm.engine import export
    from rdnet_mm.engine.build import trained_model, with_stock_parts

    inputs = config_inputs(cfg, args.checkpoint)
    with Outputs('export', files=[out], inputs=inputs, overwrite=args.overwrite):
        task = task_of(cfg)
        model = trained_model(with_stock_parts(cfg), args.checkpoint)  # stock parts export best
        metadata = export.describe(cfg, model)
        out.parent.mkdir(parents=True, exist_ok=True)
        if weights:
            export.export_weights(model, metadata, out, for_timm=args.layout == 'timm')
            print(f'Wrote {out}.')
        else:
            graph = export.Graph(model, task, args.backbone_only)
            report = export.export_graph(graph, metadata, out, args.shape or task.input_shape(cfg))
            print(f'Wrote {out}. {report}')
