"""Run a trained model over images, and collect what the analyses need."""

import random
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.device import get_device
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from torch import Tensor
from tqdm import tqdm

from rdnet_mm.analysis import cost
from rdnet_mm.analysis.cka import SMALLEST_BATCH, branch_grams
from rdnet_mm.analysis.diversity import raw_margins
from rdnet_mm.cfg.options import apply_options
from rdnet_mm.cfg.read import read_config
from rdnet_mm.cfg.walk import datasets, type_name
from rdnet_mm.data.parallel import parallel_map
from rdnet_mm.data.pipelines import timm_test_pipeline
from rdnet_mm.data.shifts import Shift
from rdnet_mm.engine.build import model_of, trained_model
from rdnet_mm.engine.check import check_files
from rdnet_mm.engine.checkpoints.class_order import follow_classes
from rdnet_mm.engine.checkpoints.pretrained import strict_pretrained
from rdnet_mm.engine.error_messages import LoadNaming
from rdnet_mm.engine.network import test_steps
from rdnet_mm.engine.options import set_loader_defaults
from rdnet_mm.errors import UserError
from rdnet_mm.tasks import task_of
from rdnet_mm.tasks.transforms import with_our_reader
from rdnet_mm.weights.timm_models import pretrained_cfg
from rdnet_mm.weights.zoo import zoo


def network_config(name: str, options: Sequence[str] = (), data_root: str | None = None) -> Config:
    """Read the config `name`, or make one for the classifier `timm/NAME`."""
    is_timm = name.startswith('timm/') and not name.endswith('.py')
    cfg = _timm_config(name.removeprefix('timm/')) if is_timm else read_config(name)
    return apply_options(cfg, options, data_root)


def load_network(name: str, cfg: Config, weights: str | None) -> Any:
    """The model of `cfg`, which is the `network_config` of `name`.

    Without `weights`, a shipped config loads its released checkpoint. Any other config loads only
    its backbone's pretrained weights, which is an error for a classifier.
    """
    if weights := weights or zoo().get(name, {}).get('Weights'):
        if type_name(cfg.model) == 'TimmClassifier':
            cfg.model.pretrained = False
        return trained_model(cfg, weights)
    model = model_of(cfg)
    if 'backbone' in cfg.model:
        if not task_of(cfg).dense or not cfg.model.backbone.get('init_cfg'):
            raise UserError(f'{name} has no released weights. Give a checkpoint.')
        with strict_pretrained(model.backbone, cfg.get('pretrained_may_differ', ()), 'backbone'):
            model.backbone.init_weights()
    return model.to(get_device()).eval()


def _timm_config(name: str) -> Config:
    known = pretrained_cfg(name)
    cfg = read_config('rdnet_t_in1k')
    cfg.model = {'type': 'TimmClassifier', 'model_name': name, 'pretrained': True}
    cfg.data_preprocessor.update({k: [255 * v for v in getattr(known, k)] for k in ('mean', 'std')})
    pipeline = timm_test_pipeline(known.input_size[1], known.crop_pct)
    pipeline[1]['interpolation'] = known.interpolation
    cfg.test_dataloader.dataset.pipeline = pipeline
    return cfg


def test_loader(cfg: Config) -> Any:
    check_files(cfg, ['test'])
    set_loader_defaults(cfg)
    with DefaultScope.overwrite_default_scope(cfg.get('default_scope')):
        return Runner.build_dataloader(cfg.test_dataloader)


def labelled_batches(model: Any, loader: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """A classifier's normalised images and their labels."""
    if hasattr(model, 'dataset_meta'):
        follow_classes(loader.dataset, model.dataset_meta['classes'], 'The checkpoint')
    for batch in tqdm(loader, unit='batch', disable=None):
        data = model.data_preprocessor(batch)
        yield data['inputs'], torch.cat([sample.gt_label for sample in data['data_samples']])


@torch.no_grad()
def subnet_outputs(cfg: Config, model: Any, points: int) -> tuple[Tensor, float, Tensor]:
    """Each image's raw margins, the ensemble's top-1, and the features of about `points` images."""
    if type_name(cfg.model.get('head') or {}) != 'LCFHead':
        raise UserError('This analysis is of the sub-networks of an LCFHead. The config has none.')
    loader = test_loader(cfg)
    stride, seen, correct = ceil(len(loader.dataset) / points), 0, 0
    margins, kept = [], []
    for images, labels in labelled_batches(model, loader):
        features = model.head.subnets.features(model.extract_feat(images)[-1])
        logits = model.head.subnets.fc(features)
        margins.append(raw_margins(logits, labels).cpu())
        first = -seen % stride  # keep every `stride`th image, counting across batches
        kept.append(features[first::stride].to('cpu', copy=True))
        correct += int((logits.mean(dim=1).argmax(dim=1) == labels).sum())
        seen += len(labels)
    return torch.cat(margins), 100 * correct / seen, torch.cat(kept)


def _file_batches(
    model: Any, paths: Sequence[Path], steps: list[Any], batch_size: int, border: int = 0
) -> Iterator[Tensor]:
    """Normalised images, in the order of `paths`."""
    with DefaultScope.overwrite_default_scope('mmpretrain'):
        read = LoadNaming(with_our_reader(Compose(steps[:1]).transforms[0]))
        prepare = Compose(steps[1:])

    def load(path: Path) -> Tensor:
        results = read({'img_path': str(path)})
        if border:
            results['img'] = results['img'][border:-border, border:-border]
        return prepare(results)['inputs']

    loaded = parallel_map(load, paths, 2 * batch_size)
    while images := list(islice(loaded, batch_size)):
        yield model.data_preprocessor({'inputs': images, 'data_samples': None})['inputs']


def layer_grams(
    models: Sequence[Any], paths: Sequence[Path], size: int, batch_size: int
) -> Iterator[list[Tensor]]:
    """For each batch of `paths`, each model's `branch_grams`."""
    paths = random.Random(0).sample(paths, len(paths))  # a batch of one class would bias the sum
    steps = timm_test_pipeline(size, crop_ratio=1.0)
    streams = [_file_batches(model, paths, steps, batch_size) for model in models]
    total = ceil(len(paths) / batch_size)
    for batches in tqdm(zip(*streams, strict=True), total=total, unit='batch', disable=None):
        if len(batches[0]) >= SMALLEST_BATCH:
            networks = (getattr(model, 'backbone', model) for model in models)
            yield list(map(branch_grams, networks, batches))


def _require_classifier(cfg: Config) -> None:
    if task_of(cfg).dense:
        raise UserError('This analysis is of classifiers. `rdnet-mm profile` times any model.')


@torch.no_grad()
def at_resolution(cfg: Config, model: Any, size: int) -> dict[str, float]:
    """Top-1 on the test set, and one image's latency and peak memory, with inputs of `size`."""
    _require_classifier(cfg)
    cfg, usual = deepcopy(cfg), task_of(cfg).paper_shape(cfg)[0]
    pipeline = datasets(cfg.test_dataloader)[0]['pipeline']
    sized = [(step, key) for step in pipeline for key in ('scale', 'crop_size') if key in step]
    for step, key in sized:
        scaled = (np.array(step[key]) * size // usual).tolist()
        step[key] = scaled if isinstance(scaled, int) else tuple(scaled)
    if not sized:
        pipeline.insert(-1, {'type': 'Resize', 'scale': size})
    loader = test_loader(cfg)
    correct = 0
    for images, labels in labelled_batches(model, loader):
        correct += int((model(images).argmax(dim=1) == labels).sum())
    one = partial(model, images[:1])
    return {
        'size': size,
        'top-1 (%)': 100 * correct / len(loader.dataset),
        'latency (ms)': 1e3 * cost.median_seconds([one], images.device, repeats=5)[0],
        'memory (MiB)': cost.peak_bytes(one, images.device) / 2**20,
    }


@torch.no_grad()
def shifted_accuracy(cfg: Config, model: Any, shift: Shift, batch_size: int) -> float:
    _require_classifier(cfg)
    steps = test_steps(cfg, upright=False)
    paths, truths = zip(*shift.samples, strict=True)
    batches = _file_batches(model, paths, steps, batch_size, shift.border)
    guesses: list[int] = []
    for images in tqdm(batches, total=ceil(len(paths) / batch_size), disable=None):
        if (logits := model(images)).shape[1] != 1000:
            raise UserError(f"These sets need ImageNet's 1,000 classes, not {logits.shape[1]}.")
        guesses += [shift.classes[i] for i in logits[:, shift.classes].argmax(dim=1).tolist()]
    hits = [guess in labels for guess, labels in zip(guesses, truths, strict=True)]
    return 100 * sum(hits) / len(hits)
