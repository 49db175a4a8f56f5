"""Give an mmseg, mmdet or mmpretrain config another backbone, or only our fast parts."""

from argparse import ArgumentParser, Namespace

from rdnet_mm.cli.common import CONFIG_HELP, add_writing_arguments, load_config
from rdnet_mm.compat.noise import quiet
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import Outputs
from rdnet_mm.weights.backbones import KEEP


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('config', metavar='CONFIG', help=CONFIG_HELP)
    add_writing_arguments(parser, KEEP)
    parser.add_argument('--keep-optimizer', action='store_true', help='do not switch to AdamW')


def run(args: Namespace) -> None:
    cfg = load_config(args.config)
    from rdnet_mm.authoring.swap import swap
    from rdnet_mm.authoring.trial import prove
    from rdnet_mm.cfg.inputs import config_inputs
    from rdnet_mm.cfg.write import check_new_file, portable_bases, write_config

    check_new_file(args.out)
    outputs = Outputs('swap', files=[args.out], inputs=config_inputs(cfg), overwrite=args.overwrite)
    bases = portable_bases(args.config, cfg, args.out)
    change = 'with the fast parts' if args.backbone == KEEP else f'on the backbone {args.backbone}'
    comment = f'Written by `rdnet-mm swap`. It is its base, {change}.'
    try:
        with outputs, quiet():
            swapped, changes = swap(cfg, args.backbone, args.keep_optimizer)
            write_config(args.out, comment, bases, swapped, prove)
    except UserError as error:
        raise UserError(f'Cannot swap {args.config}: {error}') from error
    print(*changes or ['None of its parts has a faster version. It gets our runner.'], sep='\n')
    print(f'\nWrote {args.out}. It builds, and an image has run through it.')
