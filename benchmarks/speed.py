"""Time our models beside the stock stack, in one run, on whatever device is here.

Stock is timm's RDNet through `TIMMBackbone`, under the toolbox's own heads. Both sides get the
same weights, input, precision and optimizer groups, and take turns. Each has a process of its own:
on a CPU, the heap that other work leaves behind changes a network's time by a third.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from io import StringIO
from statistics import median

import timm
import torch
from matplotlib.figure import Figure
from mmengine.evaluator import Evaluator
from mmengine.logging import MMLogger
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope

from benchmarks.activations import saved_bytes
from benchmarks.stock import MASK_RCNN_R50, UPERNET_CONVNEXT, both_configs, stock_optimizer
from rdnet_mm.analysis import cost
from rdnet_mm.cli.common import load_config
from rdnet_mm.engine.build import class_count, model_of
from rdnet_mm.engine.training.compiling import compile_model
from rdnet_mm.nn import RDNet
from rdnet_mm.tasks import task_of
from rdnet_mm.weights.layouts import split_backbone

GPU = torch.cuda.is_available()
DEVICE = torch.device('cuda' if GPU else 'cpu')
HALF = 'bfloat16' if GPU and torch.cuda.get_device_capability() >= (8, 0) else 'float16'
autocast = partial(torch.autocast, 'cuda', getattr(torch, HALF)) if GPU else nullcontext


@dataclass
class Side:
    """One of the two things compared. Its time is divided by `scale`."""

    work: Callable[[], object]
    saved_bytes: Callable[[], int] | None = None
    scale: float = 1


def both_models(name, *options):
    """(config, model) for stock and for ours. Only ours has a detector's output norms."""
    pairs = [(cfg, model_of(cfg).to(DEVICE)) for cfg in both_configs(name, *options)]
    missing, unused = pairs[1][1].load_state_dict(pairs[0][1].state_dict(), strict=False)
    assert not unused and all('out_norms' in key for key in missing)
    return pairs


def training_step(name, batch_size, shape, *options, compile_stock=False, compile_ours=False):
    (_, stock), (cfg, ours) = both_models(name, *options)
    batch = task_of(cfg).random_batch(batch_size, shape, class_count(cfg))
    # The weights stay as they are, so that a detector's proposals do too.
    cfg.optim_wrapper.optimizer.lr = 0.0
    if '::' in name:  # both keep the config's own optimizer
        cfg.optim_wrapper.pop('loss_scale', None)
        cfg.optim_wrapper.update(
            {'type': 'AmpOptimWrapper', 'dtype': HALF} if GPU else {'type': 'OptimWrapper'}
        )
        # mmseg's constructor prints every parameter's name.
        with DefaultScope.overwrite_default_scope(cfg.default_scope), redirect_stdout(StringIO()):
            their_optimizer = build_optim_wrapper(stock, cfg.optim_wrapper)
            our_optimizer = build_optim_wrapper(ours, cfg.optim_wrapper)
    else:
        our_optimizer = build_optim_wrapper(ours, cfg.optim_wrapper)
        their_optimizer = stock_optimizer(stock, ours, our_optimizer, HALF if GPU else None)
    if compile_stock:
        stock.train_step = torch.compile(stock.train_step)
    if compile_ours:
        compile_model(ours, cfg)

    def side(model, optimizer):
        if cfg.default_scope == 'mmseg':
            model.data_preprocessor.size = shape

        def forward():
            with optimizer.optim_context(model):
                return model(**model.data_preprocessor(deepcopy(batch), True), mode='loss')

        return Side(
            lambda: model.train_step(deepcopy(batch), optimizer),
            lambda: saved_bytes(forward, model),
        )

    return [side(stock, their_optimizer), side(ours, our_optimizer)]


def test_step(name, shape, original=None):
    pairs = both_models(name)
    cfg = pairs[1][0]
    batch = task_of(cfg).random_batch(1, original or shape, class_count(cfg))
    batch['inputs'] = task_of(cfg).random_batch(1, shape, 1)['inputs']
    batch['data_samples'][0].set_metainfo(dict(img_shape=shape))

    def side(_, model):
        metric = Evaluator(dict(type='mmseg.IoUMetric'))
        metric.dataset_meta = dict(classes=range(class_count(cfg)))

        @torch.no_grad()
        def work():
            with autocast():
                samples = model.eval().test_step(deepcopy(batch))
            if cfg.default_scope == 'mmseg':
                metric.process(samples)

        return Side(work)

    return [side(*pair) for pair in pairs]


def backbone(training, batch_size, shape, arch='tiny', with_cp=False, compile_stock=False):
    theirs = timm.create_model(f'rdnet_{arch}', features_only=True)
    ours = RDNet(arch, out_indices=range(4), with_cp=with_cp)
    ours.load_state_dict(split_backbone(theirs.state_dict())[0])
    x = torch.randn(batch_size * (16 if GPU else 1), 3, *shape, device=DEVICE)

    def work(model):
        with torch.set_grad_enabled(training), autocast():
            outputs = model(x)
        if training:
            sum(out.sum() for out in outputs).backward()
            model.zero_grad()

    models = [model.to(DEVICE).train(training) for model in (theirs, ours)]
    if compile_stock:
        models[0] = torch.compile(models[0])
    return [Side(partial(work, model)) for model in models]


def lcfnet_per_mac(batch_size):
    """Against timm's resnet50d, in seconds for each GMAC of an image."""
    ours = model_of(load_config('lcfnet_s_in1k'))
    x = torch.randn(batch_size * (16 if GPU else 1), 3, 224, 224, device=DEVICE)

    def side(model, gmacs):
        optimizer = torch.optim.AdamW(model.to(DEVICE).parameters())

        def work():
            with autocast():
                logits = model(x)
            logits.float().logsumexp(1).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return Side(work, scale=gmacs)

    return [side(timm.create_model('resnet50d'), 4.33), side(ours, 5.58)]


UPERNET, MASK_RCNN = 'upernet_rdnet_t_ade20k', 'mask_rcnn_rdnet_t_3x_coco'
CASCADE = 'cascade_mask_rcnn_rdnet_t_3x_coco'


def classes(count):
    return [f'model.{head}_head.num_classes={count}' for head in ('decode', 'auxiliary')]


CASES = {
    'UperNet-T step, 2×512²': partial(training_step, UPERNET, 2, (512, 512)),
    'UperNet-T test, 512×683': partial(test_step, UPERNET, (512, 683)),
    'Mask R-CNN-T step, 800×1216': partial(training_step, MASK_RCNN, 1 + GPU, (800, 1216)),
    'Cascade-T step, 800×1216': partial(training_step, CASCADE, 1 + GPU, (800, 1216)),
    'RDNet-T training, 224²': partial(backbone, True, 8, (224, 224)),
    'RDNet-T training, 512²': partial(backbone, True, 2, (512, 512)),
    'RDNet-T training with_cp, 512²': partial(backbone, True, 2, (512, 512), with_cp=True),
    'RDNet-T inference, 224²': partial(backbone, False, 8, (224, 224)),
    'RDNet-T inference, 512²': partial(backbone, False, 2, (512, 512)),
    'LCFNet-S step per GMAC, 224²': partial(lcfnet_per_mac, 8),
    # Sizes that nothing was tuned for.
    'RDNet-S inference, 352×416': partial(backbone, False, 4, (352, 416), 'small'),
    'UperNet-S step, 2×257×321, 19 classes': partial(
        training_step, 'upernet_rdnet_s_ade20k', 2, (257, 321), *classes(19)
    ),
    'UperNet-B step, 8×97×129, 2 classes': partial(
        training_step, 'upernet_rdnet_b_ade20k', 8, (97, 129), *classes(2)
    ),
    'UperNet-T test, from 1500×2000': partial(test_step, UPERNET, (512, 683), (1500, 2000)),
    'Mask R-CNN-T test, 608×800': partial(test_step, MASK_RCNN, (608, 800)),
    # Stock configs, before and after `swap --backbone keep`.
    'keep: UperNet-ConvNeXt-T step, 2×512²': partial(
        training_step, UPERNET_CONVNEXT, 2, (512, 512)
    ),
    'keep: Mask R-CNN-R50 step, 800×1216': partial(
        training_step, MASK_RCNN_R50, 1 + GPU, (800, 1216)
    ),
}
if GPU:
    CASES |= {
        'UperNet-T step, 8×512²': partial(training_step, UPERNET, 8, (512, 512)),
        'UperNet-T step, 8×512², stock compiled': partial(
            training_step, UPERNET, 8, (512, 512), compile_stock=True
        ),
        'UperNet-T step, 8×512², both compiled': partial(
            training_step, UPERNET, 8, (512, 512), compile_stock=True, compile_ours=True
        ),
        'Mask R-CNN-T step, 800×1216, ours compiled': partial(
            training_step, MASK_RCNN, 2, (800, 1216), compile_ours=True
        ),
        'RDNet-T training, 224², timm compiled': partial(
            backbone, True, 8, (224, 224), compile_stock=True
        ),
    }


@cache
def built(name, index):
    MMLogger.get_instance('benchmark', log_level='ERROR')
    torch.manual_seed(0)
    return CASES[name]()[index]


def run_once(*side):
    """Do the side's work, and return the CPU time that it took."""
    work, start = built(*side).work, time.process_time()
    work()
    if GPU:
        torch.cuda.synchronize()
    return time.process_time() - start


def describe(*side):
    side = built(*side)
    return side.scale, cost.peak_bytes(side.work, DEVICE), side.saved_bytes and side.saved_bytes()


def measure(name, repeats, one_process, cpu_time):
    """Print the case's row, and return our speed and peak memory as multiples of stock's."""
    spawn = multiprocessing.get_context('spawn')
    with ProcessPoolExecutor(1, spawn) as stock, ProcessPoolExecutor(1, spawn) as ours:

        def ask(question, index):
            return (ours if index or one_process else stock).submit(question, name, index).result()

        works = [partial(ask, run_once, i) for i in (0, 1)]
        if cpu_time:
            _, *rounds = ([work() for work in works] for _ in range(1 + repeats))  # one warms up
            times = list(map(median, zip(*rounds, strict=True)))
        else:
            times = cost.median_seconds(works, DEVICE, repeats)
        scales, peak, saved = zip(ask(describe, 0), ask(describe, 1), strict=True)
    times = [seconds / scale for seconds, scale in zip(times, scales, strict=True)]

    def memory(sizes):
        return (
            f'{sizes[0] >> 20} → {sizes[1] >> 20} ({sizes[1] / sizes[0]:.2f}×)'
            if any(sizes)
            else ''
        )

    cells = f'{times[0]:.3g} → {times[1]:.3g}', f'{times[0] / times[1]:.2f}×'
    print('|', ' | '.join([name, *cells, memory(peak), memory(saved)]), '|', flush=True)
    return times[0] / times[1], peak[1] / peak[0]


def draw(path, ratios):
    figure = Figure(figsize=(9, 0.3 * len(ratios) + 1), layout='constrained')
    titles = 'Speed, × stock', 'Peak memory, × stock'
    for i, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        bars = axes.barh(list(ratios), [pair[i] for pair in ratios.values()], color=f'C{i}')
        axes.bar_label(bars, fmt='%.2f', padding=2)
        axes.axvline(1, color='grey', linewidth=1, zorder=0)
        axes.set(title=titles[i], ylim=(len(ratios) - 0.4, -0.6), xmargin=0.15)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('words', nargs='*', help='run only the cases whose name has one of these')
    parser.add_argument('--repeats', type=int, default=20 if GPU else 5)
    parser.add_argument('--chart', metavar='PNG', help='also draw the ratios')
    parser.add_argument('--one-process', action='store_true', help='let both sides share a heap')
    parser.add_argument(
        '--cpu-time', action='store_true', help='for a busy machine; use one thread'
    )
    args = parser.parse_args()
    packages = ', '.join(f'{name} {version(name)}' for name in ('torch', 'timm', 'mmengine'))
    print(f'{cost.hardware(DEVICE)}; {HALF if GPU else "float32"}; {packages}')
    print(f'Medians of {args.repeats}. Each arrow goes from stock to ours.\n')
    print('| Case | Seconds | Speed | Peak MiB | MiB saved for backward |\n' + '|---' * 5 + '|')
    names = [name for name in CASES if any(word in name for word in args.words or [''])]
    ratios = {name: measure(name, args.repeats, args.one_process, args.cpu_time) for name in names}
    if args.chart:
        draw(args.chart, ratios)


if __name__ == '__main__':
    main()
