"""Train a small model on generated shapes, score it and draw its predictions. Needs no network."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rdnet_mm.cli.common import build_runner, load_config
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import Outputs, add_overwrite_argument
from rdnet_mm.tasks import TASKS, task_named


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add('--task', choices=TASKS, default='seg', help='UperNet, Mask R-CNN or a classifier')
    add('--out', metavar='DIR', type=Path, help='for all it writes (default: work_dirs/demo_TASK)')
    add_overwrite_argument(parser)


def run(args: Namespace) -> None:
    from rdnet_mm.data.shapes import write_dataset
    from rdnet_mm.weights.zoo import CONFIG_DIR

    cfg = load_config(str(CONFIG_DIR / 'demo' / f'{args.task}.py'))
    from rdnet_mm.cfg.overrides import set_data_root
    from rdnet_mm.engine.check import draw_validation
    from rdnet_mm.engine.options import set_loader_defaults
    from rdnet_mm.engine.training.run_files import CURVES

    out = args.out or Path('work_dirs', f'demo_{args.task}')
    shapes, pictures = out / 'shapes', out / 'predictions.png'
    set_data_root(cfg, str(shapes))
    set_loader_defaults(cfg)
    cfg.work_dir = str(out)
    # Check the runner's outputs now, so that a refusal comes before any shape is written.
    Outputs('train', files=[out / CURVES, out / f'{args.task}.py'], overwrite=args.overwrite)
    with Outputs('demo', files=[pictures], folders=[shapes], overwrite=args.overwrite):
        write_dataset(args.task, shapes)
        runner = build_runner(cfg, ('train', 'val'))
        runner.overwrite = args.overwrite
        runner.train()
        draw_validation(runner, pictures)

    goals = task_named(args.task).demo_goals
    scores = {name: runner.message_hub.get_scalar(f'val/{name}').current() for name in goals}
    print(f'\nOn {len(runner.val_dataloader.dataset)} images that it did not train on:')
    for name, score in scores.items():
        print(f'  {name}: {score:.4g}')
    print(f'Pictures: {pictures}\nCurves:   {out / "curves.png"}')
    if any(scores[name] < goals[name] for name in goals):
        raise UserError(f'The demo should reach {goals}. Something in this install is wrong.')
