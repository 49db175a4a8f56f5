"""Train one random network through our runner."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import MessageHub, MMLogger
from mmengine.visualization import Visualizer

from projects.randnet import backbone  # noqa: F401
from projects.randnet.spaces import Space, Trial
from rdnet_mm.engine.training.guard import Diverged
from rdnet_mm.engine.training.run import TrainFlags, train

OPTIMIZERS = {
    'SGD': dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=1e-4),
    'AdamW': dict(type='AdamW', lr=1e-3, weight_decay=0.05),
}


def trial_config(trial: Trial, space: Space, data: Path, classes: Sequence[str]) -> Config:
    """ResNet's recipe, with the trial's augmentation. It validates once, after the last epoch."""
    model: dict[str, Any] = dict(
        type='ImageClassifier',
        backbone=dict(type='RandNet', **asdict(trial.arch)),
        neck=dict(type='GlobalAveragePooling'),
        head=dict(
            type='LinearClsHead', num_classes=len(classes), in_channels=trial.arch.out_channels
        ),
    )
    model['backbone']['layers'] = [list(layer) for layer in trial.arch.layers]
    size = space.image_size
    augment: list[dict[str, Any]] = [
        dict(type='RandomCrop', crop_size=size, padding=size // 8),
        dict(type='RandomFlip', prob=0.5),
    ]
    match trial.variant:
        case 'RandAugment':
            policy = dict(policies='timm_increasing', num_policies=2, total_level=10)
            augment.append(dict(type='RandAugment', magnitude_level=trial.strength, **policy))
        case 'RandomErasing':
            augment.append(dict(type='RandomErasing', erase_prob=trial.strength, mode='rand'))
        case 'Mixup' | 'CutMix':
            model['train_cfg'] = dict(augments=dict(type=trial.variant, alpha=trial.strength))
        case 'StochasticDepth':
            model['backbone']['drop_path_rate'] = trial.strength

    def loader(split: str, steps: list[dict[str, Any]]) -> dict[str, Any]:
        read = [dict(type='LoadImageFromFile'), dict(type='Resize', scale=(size, size))]
        return dict(
            batch_size=space.batch_size,
            num_workers=0,
            sampler=dict(type='DefaultSampler', shuffle=split == 'train'),
            dataset=dict(
                type='ClassFolderDataset',
                data_root=str(data),
                split=split,
                metainfo=dict(classes=list(classes)),
                pipeline=[*read, *steps, dict(type='PackInputs')],
            ),
        )

    settings = dict(
        custom_imports=dict(imports=['rdnet_mm.plugin', 'projects.randnet.backbone']),
        default_scope='mmpretrain',
        runner_type='RecipeRunner',
        experiment_name=trial.name,
        randomness=dict(seed=trial.seed),
        model=model,
        data_preprocessor=dict(
            num_classes=len(classes),
            mean=[123.675, 116.28, 103.53],
            std=[58.395, 57.12, 57.375],
            to_rgb=True,
        ),
        train_dataloader=loader('train', augment),
        val_dataloader=loader('val', []),
        total_batch=space.batch_size,
        auto_loader=dict(num_workers=0),  # on a GPU, the runner chooses the number of workers
        optim_wrapper=dict(
            type='AutoAmpOptimWrapper',
            optimizer=OPTIMIZERS[space.optimizer],
            clip_grad=dict(max_norm=5),  # so that few networks diverge
        ),
        param_scheduler=[dict(type='CosineAnnealingLR', convert_to_iter_based=True)],
        train_cfg=dict(by_epoch=True, max_epochs=space.epochs, val_interval=space.epochs),
        val_cfg={},
        val_evaluator=dict(type='Accuracy', topk=(1,)),
        default_hooks=dict(
            logger=dict(type='LoggerHook', interval=100),
            checkpoint=dict(type='CheckpointHook', interval=1, max_keep_ckpts=1),
        ),
    )
    return Config(settings)


def top1_after_training(cfg: Config, folder: Path) -> float | None:
    """Train in `folder`, from its latest checkpoint if it has one. None means that it diverged."""
    cfg.update(work_dir=str(folder), launcher='none')
    try:
        top1 = train(cfg, TrainFlags(resume='auto')).metrics['accuracy/top1']
    except Diverged:
        top1 = None
    # mmengine would keep every run's log open and its history in memory, and a study has thousands.
    for handler in MMLogger.get_current_instance().handlers:
        handler.close()
    for kind in MMLogger, MessageHub, Visualizer:
        kind._instance_dict.popitem()
    return top1
