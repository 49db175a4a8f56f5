"""Hooks, samplers, data set wrappers and loader options, on mmengine's runner and on ours."""

import json
from importlib import import_module
from pathlib import Path

import pytest
import torch

from rdnet_mm.errors import UserError
from tests.engine.tiny_runs import (
    LOAD,
    assert_same_weights,
    boxes,
    build,
    folders,
    steps_of,
    stop_at,
    tiny_config,
    train,
)
from tests.helpers import last_checkpoint, log_of

pytestmark = [
    pytest.mark.stack,
    pytest.mark.skipif(torch.cuda.is_available(), reason='only a CPU is exact'),
]
EXACTLY = dict(rtol=0, atol=0)
SHRINK = dict(type='Resize', scale=(32, 32))
WORKER = dict(num_workers=1, persistent_workers=True)
BY_ITERATION = dict(by_epoch=False, max_iters=9)


def detector(demos, dataset=None, **options):
    return tiny_config(dataset or boxes(demos), **options)


def classifier(demos, dataset=None, **options):
    return tiny_config(dataset or folders(demos), 'mmpretrain', **options)


def hooked(base, kind, loader=(), **settings):
    return lambda demos: base(demos, hooks=[dict(type=kind, **settings)], loader=loader)


def loading(base, **loader):
    return lambda demos: base(demos, loader=loader)


def wrapped(base, inner, kind, loader=(), **settings):
    return lambda demos: base(
        demos, dict(type=kind, dataset=inner(demos), **settings), loader=loader
    )


def joined(sampler, batch_sampler=None, **options):
    def config(demos):
        both = dict(type='ConcatDataset', datasets=[boxes(demos), boxes(demos, SHRINK)])
        loader = dict(sampler=sampler, batch_sampler=batch_sampler)
        return detector(demos, both, loader=loader, **options)

    return config


def yolox(demos, **options):
    *load, pack = boxes(demos)['pipeline']
    mixing = dict(
        type='MultiImageMixDataset',
        dataset=dict(boxes(demos), pipeline=load),
        pipeline=[SHRINK, pack],
    )
    hook = dict(type='YOLOXModeSwitchHook', num_last_epochs=1, skip_type_keys=['Resize'])
    return detector(demos, mixing, hooks=[hook], **options)


SMALL_BOXES = [*LOAD, SHRINK, dict(type='PackDetInputs')]
SMALL_IMAGES = [LOAD[0], SHRINK, dict(type='PackInputs')]
SOURCES = dict(batch_size=4, source_ratio=[1, 3])
OWN_BATCHES = dict(total_batch=None, train_cfg=BY_ITERATION)

#: A config for each feature. Its run has at least five steps, and no random augmentation.
FEATURES = {
    'EMAHook': hooked(detector, 'EMAHook', momentum=0.3, begin_epoch=2),
    'mmpretrain.EMAHook': hooked(classifier, 'EMAHook', momentum=0.3, update_buffers=True),
    'PreciseBNHook': hooked(classifier, 'PreciseBNHook', num_samples=8),
    'PipelineSwitchHook': hooked(
        detector, 'PipelineSwitchHook', WORKER, switch_epoch=1, switch_pipeline=SMALL_BOXES
    ),
    'SwitchRecipeHook': hooked(
        classifier,
        'SwitchRecipeHook',
        WORKER,
        schedule=[dict(action_epoch=2, train_pipeline=SMALL_IMAGES)],
    ),
    'YOLOXModeSwitchHook': lambda demos: yolox(demos, loader=WORKER),
    'SetEpochInfoHook': hooked(detector, 'SetEpochInfoHook'),
    'DenseCLHook': hooked(classifier, 'DenseCLHook', start_iters=6),
    'WarmupParamHook': hooked(
        classifier, 'WarmupParamHook', param_name='momentum', module_name='norm', warmup_epochs=2
    ),
    'SimSiamHook': hooked(classifier, 'SimSiamHook', fix_pred_lr=True, lr=0.5),
    'EmptyCacheHook': hooked(detector, 'EmptyCacheHook', after_iter=True),
    'SyncBuffersHook': hooked(detector, 'SyncBuffersHook'),
    'SyncNormHook': hooked(detector, 'SyncNormHook'),
    'CheckInvalidLossHook': hooked(detector, 'CheckInvalidLossHook', interval=1),
    'NumClassCheckHook': hooked(detector, 'NumClassCheckHook'),
    'ClassNumCheckHook': hooked(classifier, 'ClassNumCheckHook'),
    'ProfilerHook': hooked(detector, 'ProfilerHook', by_epoch=False),
    'DefaultSampler': lambda demos: detector(demos, train_cfg=BY_ITERATION),
    'InfiniteSampler': lambda demos: detector(
        demos, loader=dict(sampler=dict(type='InfiniteSampler')), train_cfg=BY_ITERATION
    ),
    'RepeatAugSampler': loading(classifier, sampler=dict(type='RepeatAugSampler')),
    'SequentialSampler': loading(classifier, sampler=dict(type='SequentialSampler')),
    'ClassAwareSampler': loading(detector, sampler=dict(type='ClassAwareSampler')),
    'AspectRatioBatchSampler': loading(
        detector, batch_sampler=dict(type='AspectRatioBatchSampler')
    ),
    'CustomSampleSizeSampler': joined(dict(type='CustomSampleSizeSampler', dataset_size=[5, 7])),
    'MultiDataSampler': joined(dict(type='MultiDataSampler', dataset_ratio=[1, 2])),
    'MultiSourceSampler': joined(dict(type='MultiSourceSampler', **SOURCES), **OWN_BATCHES),
    'GroupMultiSourceSampler': joined(
        dict(type='GroupMultiSourceSampler', **SOURCES), **OWN_BATCHES
    ),
    'RepeatDataset': wrapped(detector, boxes, 'RepeatDataset', times=2),
    'ClassBalancedDataset': wrapped(
        classifier, folders, 'ClassBalancedDataset', dict(drop_last=True), oversample_thr=1.0
    ),
    'KFoldDataset': wrapped(classifier, folders, 'KFoldDataset', num_splits=3, seed=1),
    'num_batch_per_epoch': loading(detector, num_batch_per_epoch=2),
    'drop_last': lambda demos: detector(
        demos, loader=dict(batch_size=5, drop_last=True), total_batch=5
    ),
    'multiprocessing_context': loading(detector, **WORKER, multiprocessing_context='fork'),
    'prefetch_factor': loading(detector, num_workers=2, prefetch_factor=1, timeout=300),
    'collate_fn': loading(classifier, collate_fn=dict(type='default_collate')),
    'diff_rank_seed': lambda demos: detector(demos, randomness=dict(seed=0, diff_rank_seed=True)),
    'clip_grad': lambda demos: detector(
        demos, optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1), clip_grad=dict(max_norm=0.1))
    ),
}
QUICK = 'PreciseBNHook', 'PipelineSwitchHook', 'CustomSampleSizeSampler', 'drop_last'
QUICK += ('multiprocessing_context',)


@pytest.mark.parametrize(
    'name',
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FEATURES],
)
def test_a_feature_trains_as_under_stock_and_resumes_exactly(demos, name):
    cfg = FEATURES[name](demos)
    stock, ours = train(cfg, 'stock', 'Runner'), train(cfg, 'ours')
    assert steps_of(ours) == steps_of(stock)
    assert_same_weights(ours, stock)

    first, second = stop_at(5, cfg), train(cfg, resume='auto')
    assert steps_of(first) + steps_of(second) == steps_of(ours)
    assert_same_weights(second, ours, **EXACTLY)
    # With an EMAHook these are the averaged weights.
    theirs, unbroken, resumed = (
        torch.load(last_checkpoint(run), weights_only=False)['state_dict']
        for run in ('stock', 'ours', 'run')
    )
    torch.testing.assert_close(unbroken, theirs)
    torch.testing.assert_close(resumed, unbroken, **EXACTLY)


#: The rest of the registries, each with the reason why it has no row above.
OTHERS = {
    'in every run': """CheckpointHook IterTimerHook LoggerHook ParamSchedulerHook RuntimeInfoHook
        DistSamplerSeedHook""",
    'in a test of its own': """EarlyStoppingHook MultiDataAspectRatioBatchSampler ConcatDataset
        MultiImageMixDataset""",
    'only watches': """NaiveVisualizationHook SegVisualizationHook DetVisualizationHook
        TrackVisualizationHook GroundingVisualizationHook VisualizationHook MemoryProfilerHook
        NPUProfilerHook""",
    'needs its own model, and keeps no state': """MeanTeacherHook SetAdaptiveMarginsHook
        PrepareProtoBeforeValLoopHook PrepareTTAHook""",
    'a resume says that it is not exact': 'SwAVHook RFSearchHook',
    'needs videos': 'TrackImgSampler TrackAspectRatioBatchSampler',
}


def test_no_registered_hook_sampler_or_wrapper_has_been_overlooked():
    registered = set()
    for package in 'mmengine', 'mmseg', 'mmdet', 'mmpretrain':
        registries = import_module(f'{package}.registry')
        for registry in registries.HOOKS, registries.DATA_SAMPLERS, registries.DATASETS:
            registry.import_from_location()
            registered |= {
                name
                for name, kind in registry.module_dict.items()
                if kind.__module__.startswith('mm')
                and (registry is not registries.DATASETS or 'wrapper' in kind.__module__)
            }
    assert registered - {*FEATURES, *' '.join(OTHERS.values()).split()} == set()


@pytest.mark.parametrize(
    'config',
    [
        joined(dict(type='MultiSourceSampler', **SOURCES)),
        joined(
            dict(type='MultiDataSampler', dataset_ratio=[1, 2]),
            dict(type='MultiDataAspectRatioBatchSampler', num_datasets=2),
        ),
    ],
)
def test_a_sampler_that_composes_its_own_batches_refuses_a_total_batch(demos, config):
    with pytest.raises(UserError, match='composes each batch itself'):
        train(config(demos))


@pytest.mark.slow
def test_spawned_workers_load_the_same_batches(demos):
    spawned = loading(detector, **WORKER, multiprocessing_context='spawn')(demos)
    assert_same_weights(train(spawned), train(detector(demos), 'stock', 'Runner'))


@pytest.mark.parametrize('save_best', [None, 'score'])
def test_early_stopping_survives_a_resume_and_a_stopped_run_stays_stopped(demos, save_best):
    # Epoch 4 is the best so far, but by too little to count for the stopping.
    scores = [1.0, 2.0, 1.0, 2.05, 1.0, 1.0, 1.0, 1.0]
    hook = dict(type='EarlyStoppingHook', monitor='score', rule='greater', patience=2)
    saver = dict(type='CheckpointHook', interval=1, save_best=save_best, rule='greater')
    cfg = detector(demos, hooks=[hook], scores=scores, epochs=8)
    cfg.default_hooks.checkpoint = saver
    assert train(cfg, 'stock', 'Runner').epoch == 4
    stop_at(8, cfg)
    assert train(cfg, resume='auto').epoch == 4
    assert steps_of(train(cfg, resume='auto')) == []
    cfg.custom_hooks[0].patience = 4
    assert train(cfg, resume='auto').epoch == 6


def test_a_nan_cannot_reach_the_statistics_that_precise_bn_replaced(demos):
    cfg = FEATURES['PreciseBNHook'](demos)
    runner = build(cfg, total_batch=None)
    spoil = lambda _module, _inputs, out: out * torch.nan if len(calls) == 4 else out  # noqa: E731
    calls = runner.model.calls
    runner.model.conv.register_forward_hook(spoil)
    seen = []
    runner.model.register_forward_pre_hook(lambda m, _: seen.append(m.norm.running_mean.clone()))
    runner.train()
    assert 'Step 5 was skipped' in log_of('run') and torch.stack(seen).isfinite().all()


@pytest.mark.parametrize('prefix', ['', 'module.'])
def test_ema_starts_from_a_bare_state_dict(demos, prefix):
    start = train(detector(demos, epochs=1), 'first').model.state_dict()
    torch.save({prefix + key: value for key, value in start.items()}, 'bare.pth')
    torch.save({'state_dict': start}, 'usual.pth')
    cfg = FEATURES['EMAHook'](demos)
    stock = train(cfg, 'stock', 'Runner', load_from='usual.pth')
    assert_same_weights(train(cfg, load_from='bare.pth'), stock)
    torch.save({'state_dict': torch.load('bare.pth')}, 'nested.pth')
    assert_same_weights(train(cfg, 'nested', load_from='nested.pth'), stock)


def switching_at_epoch_8_of_10(demos, kind):
    if kind == 'YOLOXModeSwitchHook':
        return yolox(demos, epochs=10, loader=WORKER)
    base, settings = {
        'PipelineSwitchHook': (detector, dict(switch_epoch=8, switch_pipeline=SMALL_BOXES)),
        'SwitchRecipeHook': (
            classifier,
            dict(schedule=[dict(action_epoch=9, train_pipeline=SMALL_IMAGES)]),
        ),
    }[kind]
    return base(demos, hooks=[dict(type=kind, **settings)], epochs=10, loader=WORKER)


@pytest.mark.parametrize('kind', ['PipelineSwitchHook', 'YOLOXModeSwitchHook', 'SwitchRecipeHook'])
def test_max_iters_moves_a_switch_to_the_same_part_of_the_run(demos, kind):
    cfg = switching_at_epoch_8_of_10(demos, kind)
    steps = steps_of(train(cfg, 'unbroken', max_steps=10))
    switched = [step['shapes'] != steps[0]['shapes'] for step in steps]
    assert switched == [False] * 8 + [True] * 2  # in the middle of this run's third epoch
    first = stop_at(9, cfg, max_steps=10)
    assert steps_of(first) + steps_of(train(cfg, max_steps=10, resume='auto')) == steps


def test_max_iters_fits_the_other_hooks_that_follow_the_schedule(demos):
    hooks = [dict(type='mmpretrain.DenseCLHook', start_iters=18), dict(type='SetEpochInfoHook')]
    hooks.append(dict(type='EMAHook', begin_epoch=9))
    runner = train(detector(demos, hooks=hooks, epochs=10), max_steps=5)
    assert [step['weight'] for step in steps_of(runner)] == [0, 0, 0, 0.5, 0.5]
    assert [step['epoch'] for step in steps_of(runner)] == [1, 3, 5, 7, 9]
    assert torch.load(last_checkpoint('run'))['ema_state_dict']['steps'] == 1


def test_cached_mosaic_keeps_its_cache_from_one_epoch_to_the_next(demos):
    mosaic = dict(type='CachedMosaic', img_scale=(32, 32), max_cached_images=8)
    cfg = detector(demos, boxes(demos, mosaic), loader=WORKER, epochs=2)
    stock, ours = (
        [shape == (64, 64) for step in steps_of(run) for shape in step['shapes']]
        for run in (train(cfg, 'stock', 'Runner'), train(cfg))
    )
    assert ours == stock == [False] * 4 + [True] * 20


@pytest.mark.parametrize(
    'augment',
    [
        dict(type='Mixup', alpha=1.0),
        dict(type='CutMix', alpha=1.0),
        dict(type='ResizeMix', alpha=1.0),
    ],
    ids=lambda augment: augment['type'],
)
def test_the_batch_size_changes_no_batch_augmentation(demos, augment):
    cfg = classifier(demos, epochs=1)
    cfg.model.data_preprocessor.update(num_classes=3, batch_augments=dict(augments=[augment]))
    seen = {}
    for size in 4, 1:
        calls = train(cfg, f'by_{size}', train_dataloader=dict(batch_size=size)).model.calls
        assert [len(inputs) for inputs, _ in calls] == [size] * (12 // size)
        scores = [sample.gt_score for _, samples in calls for sample in samples]
        seen[size] = torch.cat([inputs for inputs, _ in calls]), torch.stack(scores)
    torch.testing.assert_close(seen[1], seen[4], **EXACTLY)
    assert seen[1][1].max(dim=1).values.min() < 1  # some images are mixed


def test_the_batch_size_changes_no_random_resize_of_a_batch(demos):
    cfg = detector(demos, epochs=1)
    resize = dict(type='BatchSyncRandomResize', random_size_range=(32, 320), interval=1)
    cfg.model.data_preprocessor.batch_augments = [resize]
    whole, halves = (
        [inputs.shape[2:] for inputs, _ in run.model.calls for _ in inputs]
        for run in (train(cfg, 'whole'), train(cfg, train_dataloader=dict(batch_size=2)))
    )
    assert halves == whole and len(set(whole)) == 3


PLATEAU = dict(type='ReduceOnPlateauLR', monitor='score', rule='greater', patience=1, factor=0.5)


@pytest.mark.parametrize('length', ['train_cfg.max_epochs', 'max_steps'])
def test_a_run_that_lowers_its_learning_rate_on_plateaus_can_be_extended(demos, length):
    cfg = detector(demos, scores=[1.0] * 7, epochs=7, param_scheduler=[PLATEAU])
    expected = steps_of(train(cfg, 'stock', 'Runner'))
    assert [step['lr'] for step in expected[::3]] == [0.1] * 3 + [0.05] * 2 + [0.025] * 2
    unit = 3 if length == 'max_steps' else 1
    first = train(cfg, **{length: 4 * unit})
    assert steps_of(first) + steps_of(train(cfg, resume='auto', **{length: 7 * unit})) == expected


def test_what_a_plateau_schedule_cannot_follow_is_refused_by_name(demos):
    cosine = dict(type='CosineAnnealingLR')
    cfg = detector(demos, scores=[1.0] * 4, epochs=2, param_scheduler=[PLATEAU, cosine])
    train(cfg)
    with pytest.raises(UserError, match='CosineAnnealingLR would take another shape'):
        train(cfg, resume='auto', train_cfg=dict(max_epochs=4))
    with pytest.raises(UserError, match='Undo the edit of optimizer'):
        train(cfg, resume='auto', optim_wrapper=dict(optimizer=dict(lr=1.0)))


def test_each_validation_logs_its_own_scores(demos):
    smooth = dict(data_src='loss', method_name='mean', window_size=100)
    best = dict(data_src='score', log_name='best', method_name='max')
    cfg = detector(demos, scores=[4.0, 2.0, None], log_processor=dict(custom_cfg=[smooth, best]))
    train(cfg, visualizer=dict(type='Visualizer', vis_backends=[dict(type='LocalVisBackend')]))
    lines = next(Path('run').glob('*/vis_data/scalars.json')).read_text().splitlines()
    logged = [entry for entry in map(json.loads, lines) if 'lr' not in entry]
    assert [(entry.get('loss'), entry.get('best')) for entry in logged] == [
        (4, 4),
        (2, 4),
        (None, None),
    ]
