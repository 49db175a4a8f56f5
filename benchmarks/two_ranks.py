"""Train a config on two CPU ranks, from random weights and on random images.

DDP finds a parameter that got no gradient only at the second step, so each rank takes two.
"""

import multiprocessing
import os
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from mmengine.dist import all_gather_object
from mmengine.registry import RUNNERS
from torch.multiprocessing import ProcessRaisedException, start_processes

from rdnet_mm.authoring.trial import without_downloads
from rdnet_mm.cfg.walk import drop_pretrained, nodes
from rdnet_mm.cli.common import load_config
from rdnet_mm.compat.noise import quiet
from rdnet_mm.compat.rank_exit import leave_ranks
from rdnet_mm.engine.build import class_count
from rdnet_mm.tasks import task_of


class RankFailed(Exception):
    """Holds the message of the error that a rank raised."""


def train_on_two_ranks(config, side):
    """Take two training steps and a test step on images of `side`², and return rank 0's losses.

    Raises `RankFailed` unless the losses are finite, the backbone learns, the ranks end with the
    same weights and the model predicts.
    """
    # Ranks are forked from a process that has done the imports and nothing else.
    context = multiprocessing.get_context('forkserver')
    context.set_forkserver_preload([__name__, 'rdnet_mm.plugin'])
    results = context.SimpleQueue()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES='', OMP_NUM_THREADS='1'),
    ):
        try:
            arguments = str(config), side, folder, results
            start_processes(_rank, arguments, nprocs=2, start_method='forkserver')
        except ProcessRaisedException as error:
            raise RankFailed(results.get()) from error
    return results.get()


def _rank(rank, config, side, folder, results):
    dist.init_process_group('gloo', f'file://{folder}/ranks', world_size=2, rank=rank)
    try:
        with quiet():
            losses = _train(without_downloads(load_config(config)), side, folder)
    except Exception as error:
        results.put(f'{type(error).__name__}: {error}'[:1000])
        raise
    leave_ranks()
    if rank == 0:
        results.put(losses)


def _train(cfg, side, folder):
    cfg.update(launcher='pytorch', work_dir=folder, log_level='ERROR')
    cfg.randomness = dict(seed=0, diff_rank_seed=True)
    cfg.setdefault('runner_type', 'RecipeRunner')
    runner = RUNNERS.build(cfg)
    wrapped, model = runner.model, runner.model.module
    for module in model.modules():
        drop_pretrained(vars(module))
    model.init_weights()
    for tensor in model.state_dict().values():
        dist.broadcast(tensor, 0)
    if cfg.default_scope == 'mmseg':
        model.data_preprocessor.size, model.data_preprocessor.size_divisor = (side, side), None
    optimizer = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.message_hub.update_info_dict({'iter': 0, 'epoch': 0})

    untrained = _fingerprint(model.backbone)
    wrapped.train()
    # BatchNorm after global pooling needs two images, and detectors have none.
    count = 1 if cfg.default_scope == 'mmdet' else 2
    losses = [wrapped.train_step(_batch(cfg, count, side), optimizer)['loss'] for _ in range(2)]
    assert all(loss.isfinite() for loss in losses), 'the loss is not finite'
    assert _fingerprint(model.backbone) != untrained, 'the backbone did not learn'
    first, second = all_gather_object(_fingerprint(model))
    assert first == second, "the ranks' weights differ"
    wrapped.eval()
    with torch.no_grad():
        (sample,) = model.test_step(_batch(cfg, 1, side))
    assert any(key.startswith('pred_') for key, _ in sample.items()), 'nothing was predicted'
    return [loss.item() for loss in losses]


def _fingerprint(model):
    return [parameter.detach().sum(dtype=torch.float64).item() for parameter in model.parameters()]


def _batch(cfg, count, side):
    batch = task_of(cfg).random_batch(count, (side, side), class_count(cfg))
    has_masks = any(node.get('with_mask') for node in nodes(cfg.train_dataloader))
    if cfg.default_scope == 'mmdet' and not has_masks:
        for sample in batch['data_samples']:
            del sample.gt_instances.masks
    return batch
