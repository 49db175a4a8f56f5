"""Write a config that puts one of our backbones into an mmseg, mmdet or mmpretrain config."""

from argparse import ArgumentParser, Namespace

from rdnet_mm.cli.common import CONFIG_HELP, add_writing_arguments, load_config
from rdnet_mm.compat.noise import quiet
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import Outputs


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('config', metavar='CONFIG', help=CONFIG_HELP)
    add_writing_arguments(parser)
    parser.add_argument('--keep-optimizer', action='store_true', help='do not switch to AdamW')


def run(args: Namespace) -> None:
    cfg = load_config(args.config)
    from rdnet_mm.authoring.swap import prove, swap
    from rdnet_mm.cfg.inputs import config_inputs
    from rdnet_mm.cfg.write import check_new_file, portable_bases, write_config

    check_new_file(args.out)
    outputs = Outputs('swap', files=[args.out], inputs=config_inputs(cfg), overwrite=args.overwrite)
    bases = portable_bases(args.config, cfg, args.out)
    comment = f'Written by `rdnet-mm swap`. It is its base, on the backbone {args.backbone}.'
    try:
        with outputs, quiet():
            swapped, changes = swap(cfg, args.backbone, args.keep_optimizer)
            write_config(args.out, comment, bases, swapped, prove)
    except UserError as error:
        raise UserError(f'Cannot swap the backbone of {args.config}: {error}') from error
    print(*changes, sep='\n')
    print(f'\nWrote {args.out}. It builds, and an image has run through it.')
