import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import timm
import torch
from mmengine.config import Config

from tests.helpers import ROOT, TASKS, cli, cli_error, last_checkpoint, log_of, shell, weights
from tests.weights.foreign import timm_rdnet

pytestmark = pytest.mark.stack
QUICK = '--max-iters', 2, '--no-validate'


@pytest.mark.parametrize('task', TASKS)
def test_a_run_leaves_its_config_log_checkpoint_and_curves(demos, task, capsys):
    checkpoint = demos[task].train('run', '--max-iters', 2, '--batch-size', 2)
    assert torch.load(checkpoint, weights_only=True)['meta']['iter'] == 2
    assert Config.fromfile(f'run/{task}.py').max_steps == 2
    passes = Config.fromfile(demos[task].config).total_batch // 2
    assert f'2 image(s) × {passes} micro-batches (gradient accumulation)' in log_of('run')
    assert Path('run/curves.png').stat().st_size > 5000
    assert 'Validating' in capsys.readouterr().err


def test_accumulation_takes_the_same_steps_as_one_large_batch(demos):
    steady = 'model.backbone.drop_path_rate=0', 'model.train_cfg=None', 'param_scheduler=None'
    sgd = 'optim_wrapper.optimizer.type=SGD', 'optim_wrapper.optimizer.lr=0.1'
    flags = *QUICK, '--cfg-options', *steady, *sgd
    whole = demos['cls'].train('whole', *flags)
    parts = demos['cls'].train('parts', *flags, '--batch-size', 5)
    torch.testing.assert_close(weights(parts), weights(whole), rtol=1e-4, atol=1e-6)


def first_loss(work_dir):
    hub = torch.load(last_checkpoint(work_dir), weights_only=True)['message_hub']
    return hub['runtime_info']['curves']['loss'][0][1]


def first_group(work_dir):
    return torch.load(last_checkpoint(work_dir), weights_only=True)['optimizer']['param_groups'][0]


@pytest.mark.parametrize(
    ('flags', 'lr', 'accumulates'),
    [
        (('--batch-size', 4), 1e-3, True),
        (('--total-batch', 6, '--batch-size', 3), 1e-3 * 6 / 24, True),
        (('--auto-scale-lr', '--batch-size', 4), 1e-3 * 4 / 512, False),
        (('--cfg-options', 'total_batch=None', 'train_dataloader.batch_size=4'), 1e-3, False),
    ],
)
def test_what_the_batch_flags_do_to_the_learning_rate(demos, flags, lr, accumulates):
    demos['cls'].train('run', *QUICK, *flags, '--cfg-options', 'param_scheduler=None')
    assert first_group('run')['lr'] == pytest.approx(lr)
    assert ('accumulation' in log_of('run')) == accumulates


def test_max_iters_stops_an_epoch_schedule_in_mid_epoch(demos):
    demos['cls'].train('run', '--total-batch', 4, '--max-iters', 5, '--no-validate')
    meta = torch.load(last_checkpoint('run'), weights_only=True)['meta']
    assert (meta['epoch'], meta['iter']) == (2, 5)
    assert first_group('run')['lr'] < 0.2 * first_group('run')['initial_lr']


def test_pretrained_takes_a_timm_file_and_says_so(demos):
    torch.save(timm_rdnet().state_dict(), 'timm.pth')
    still = '--cfg-options', 'optim_wrapper.optimizer.lr=0'
    trained = weights(demos['seg'].train('run', *QUICK, '--pretrained', 'timm.pth', *still))
    assert 'into a custom RDNet from timm.pth' in log_of('run')
    stem = torch.load('timm.pth')['stem.0.weight']
    assert torch.equal(trained['backbone.stem.conv.weight'], stem)


def test_empty_images_and_crowds_train_and_score(demos):
    shutil.copytree(demos['det'].root, 'data')
    for file in Path('data').glob('*.json'):
        coco = json.loads(file.read_text())
        coco['annotations'] = [a for a in coco['annotations'] if a['image_id'] % 2]
        crowd = dict(iscrowd=1, segmentation=dict(size=[96, 96], counts=[500, 300, 96 * 96 - 800]))
        for annotation in coco['annotations']:
            annotation.update(crowd if annotation['image_id'] == 1 else {})
        file.write_text(json.dumps(coco))
    keep_empty = 'train_dataloader.dataset.filter_cfg.filter_empty_gt=False'
    flags = '--total-batch', 1, '--max-iters', 12, '--cfg-options', keep_empty
    checkpoint = demos['det'].train('run', '--data-root', 'data', *flags)
    assert all(tensor.isfinite().all() for tensor in weights(checkpoint).values())
    tested = demos['det'].test(checkpoint, '--data-root', 'data')
    assert f'coco/segm_mAP: {tested["coco/segm_mAP"]:.4f}' in log_of('run')
    assert 'skipped' not in log_of('run')


@pytest.mark.parametrize(
    ('name', 'hints'),
    [
        ('upernet_rdnet_t_ade20k', ['annotations/validation', 'ADEChallengeData2016.zip']),
        ('mask_rcnn_rdnet_t_1x_coco', ['val2017', 'cocodataset.org']),
        ('rdnet_t_in1k', ['val/n01440764', 'image-net.org']),
    ],
)
def test_missing_data_is_explained_before_anything_is_built(name, hints):
    message = cli_error('train', name)
    assert all(hint in message for hint in [*hints, '--data-root'])
    assert not Path('work_dirs').exists()


@pytest.mark.parametrize(
    ('flags', 'message'),
    [
        (('--batch-size', 1), 'cannot train on one image at a time'),
        (('--pretrained', 'absent.pth'), 'no weights file at absent.pth'),
        (('--resume', 'absent.pth'), 'no weights file at absent.pth'),
        (('--auto-scale-lr', '--total-batch', 4), 'Use one'),
        (('--cfg-options', 'oops'), 'KEY=VALUE'),
        (('--cfg-options', 'model.backbone.depth=50'), "'depth'"),
        (('--cfg-options', 'model.decode_head.type=Absent'), 'Absent is not in'),
        (('--cfg-options', 'optim_wrapper.accumulative_counts=2'), 'already accumulates'),
        (('--cfg-options', 'optim_wrapper.paramwise_cfg.norm_decay_mult=0'), 'would ignore'),
    ],
)
def test_a_mistake_ends_in_a_message(demos, flags, message):
    assert message in demos['seg'].train_error(*flags)


def test_a_bad_config_ends_in_a_message():
    Path('broken.py').write_text('model = dict(')
    assert 'SyntaxError' in cli_error('train', 'broken.py')
    assert 'rdnet-mm list' in cli_error('train', 'absent')
    assert 'no config at absent.py' in cli_error('train', 'absent.py')
    assert 'no config at' in cli_error('train', 'mmdet::absent/absent.py')


def test_a_stock_config_runs_by_its_toolbox_name(demos):
    data = [
        f'{split}_dataloader.dataset.{setting}'
        for split in ('train', 'val')
        for setting in ('classes=a,b,c', f'split={split}')
    ]
    flags = *demos['cls'].args('run'), '--max-iters', 1, '--amp', '--no-persistent-workers'
    small = 'train_dataloader.batch_size=2', 'train_dataloader.num_workers=1'
    config = 'mmpretrain::resnet/resnet18_8xb32_in1k.py'
    cli('train', config, *flags, '--cfg-options', *data, *small, 'val_dataloader.num_workers=0')
    run = torch.load(last_checkpoint('run'), weights_only=True)['meta']['run']
    assert (run['total_batch'], run['passes'], run['optimizer_type']) == (2, 1, 'SGD')
    assert first_group('run')['lr'] == 0.1 and 'Total batch' not in log_of('run')


@pytest.mark.skipif(torch.cuda.is_available(), reason='is about machines with no GPU')
@pytest.mark.parametrize(('native', 'dtype'), [(True, 'bfloat16'), (False, 'float32')])
def test_amp_uses_bfloat16_on_a_cpu_that_has_it(demos, monkeypatch, native, dtype):
    monkeypatch.setattr('rdnet_mm.engine.optim.wrapper.cpu_has_bfloat16', lambda: native)
    seen = set()

    def note(module, _inputs, out):
        if isinstance(module, torch.nn.Linear):
            seen.add(out.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        demos['cls'].train('run', *QUICK, '--total-batch', 2, '--amp')
    assert seen == {getattr(torch, dtype)}


def test_compile_works_with_a_paramwise_cfg(demos):
    options = 'optim_wrapper.paramwise_cfg.decay_rate=0.9', 'optim_wrapper.optimizer.type=SGD'
    flags = *QUICK, '--total-batch', 4, '--cfg-options', *options, 'optim_wrapper.optimizer.lr=1'
    compiled = demos['cls'].train('run', *flags, 'compile.backend=eager')
    assert 'Model has been "compiled"' in log_of('run')
    torch.testing.assert_close(weights(compiled), weights(demos['cls'].train('eager', *flags)))


@pytest.mark.slow
@pytest.mark.parametrize(('task', 'toolbox'), [('seg', 'mmseg'), ('cls', 'mmpretrain')])
def test_the_toolboxes_own_tools_run_our_configs(demos, task, toolbox):
    tools, demo = Path(find_spec(toolbox).origin).parent / '.mim/tools', demos[task]
    Path('shapes').symlink_to(demo.root)
    options = '--work-dir', 'run', '--cfg-options', 'max_steps=2'
    loaders = (f'{split}_dataloader.persistent_workers=False' for split in ('train', 'val'))
    shell(sys.executable, tools / 'train.py', demo.config, *options, *loaders)
    output = shell(sys.executable, tools / 'test.py', demo.config, last_checkpoint('run'))
    assert 'do not match' not in output and '(test)' in output


@pytest.mark.gpu
@pytest.mark.parametrize('task', TASKS)
def test_a_gpu_trains_in_mixed_precision_unless_told_not_to(demos, task):
    demos[task].train('mixed', *QUICK, '--total-batch', 2)
    demos[task].train('full', *QUICK, '--total-batch', 2, '--no-amp')
    assert 'float16 on cuda' in log_of('mixed') and 'float32 on cuda' in log_of('full')
    mixed, full = first_loss('mixed'), first_loss('full')
    assert mixed != full and mixed == pytest.approx(full, rel=0.05)


@pytest.mark.slow
@pytest.mark.realdata
def test_the_shipped_upernet_on_real_ade20k_files(real_data):
    torch.save(timm.create_model('rdnet_tiny').state_dict(), 'timm.pth')
    config = ROOT / 'configs/upernet_rdnet_t_ade20k.py'
    data = '--data-root', real_data / 'ade/ADEChallengeData2016', '--work-dir', 'run'
    flags = '--pretrained', 'timm.pth', '--total-batch', 2, '--max-iters', 1, '--no-validate'
    cli('train', config, *data, *flags)
    cli('test', config, last_checkpoint('run'), *data, '--show-dir', 'pictures')
    assert 'into RDNet-T' in log_of('run')
    images = list((data[1] / 'images/validation').glob('*.jpg'))
    assert len(list(Path('pictures').rglob('*.png'))) == len(images)
