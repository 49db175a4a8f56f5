import csv
import json
import logging
import sys
import tarfile

import pytest
import timm
import torch
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS
from PIL import Image

pytest.importorskip('open_clip')

import open_clip

from projects.clip import run
from projects.clip.classes import LabelledImages, class_name
from rdnet_mm.cfg.overrides import set_pretrained
from rdnet_mm.cfg.read import read_config
from rdnet_mm.errors import UserError
from rdnet_mm.nn import RDNet
from rdnet_mm.weights.loading import load_backbone
from tests.helpers import ROOT, shell

SCRIPT = ROOT / 'projects/clip/run.py'
SHORT = '--quick', '--batch-size=12', '--epochs=1', '--warmup=2'


def clip(data, out, *flags):
    handlers, level = logging.root.handlers[:], logging.root.level
    try:
        run.main([*map(str, ['--data', data, '--out', out, *SHORT, *flags])])
    finally:  # OpenCLIP sets up the root logger
        logging.root.handlers, logging.root.level = handlers, level
    return json.loads((out / 'results.json').read_text())


def mini(checkpoint=None):
    return open_clip.create_model('RDNet-mini', checkpoint).eval()


@pytest.fixture(scope='module')
def trained_clip(colours, tmp_path_factory):
    out = tmp_path_factory.mktemp('clip')
    return out, clip(colours, out, '--epochs', 8, '--save-frequency', 4)


@pytest.mark.parametrize(('name', 'millions'), [('RDNet-B', 150), ('convnext_base', 152)])
def test_the_models_have_the_papers_sizes(name, millions):
    with torch.device('meta'):
        model = open_clip.CLIP(**open_clip.get_model_config(name))
    assert round(sum(p.numel() for p in model.parameters()) / 1e6) == millions


def test_the_tower_is_timms_rdnet(tmp_path):
    reference = timm.create_model('rdnet_tiny', num_classes=0, ls_init_value=0.1).eval()
    torch.save(reference.state_dict(), tmp_path / 'timm.pth')
    tower = timm.create_model('rdnet_mm_tower', arch='tiny').eval()
    load_backbone(tower, tmp_path / 'timm.pth')
    images = torch.randn(1, 3, 64, 64)
    with torch.no_grad():
        torch.testing.assert_close(tower(images), reference(images), atol=1e-4, rtol=1e-4)


def test_openclip_can_lock_and_checkpoint_the_tower():
    model = mini()
    model.set_grad_checkpointing()
    assert model.visual.trunk.with_cp
    model.lock_image_tower(unlocked_groups=2)
    free = {name for name, p in model.visual.named_parameters() if p.requires_grad}
    assert {'.'.join(name.split('.')[:3]) for name in free} == {
        'head.proj.weight',
        'trunk.pool_norms.3',
    }
    with pytest.raises(UserError, match='no weights for a custom RDNet'):
        open_clip.create_model('RDNet-mini', pretrained_image=True)


def test_class_names():
    folders = 'n01440764', 'n15075141', 'fire_truck'
    assert list(map(class_name, folders)) == ['tench', 'toilet paper', 'fire truck']


def test_training_on_captions_learns_the_classes(colours, trained_clip):
    out, results = trained_clip
    with (out / 'captions.tsv').open(newline='') as file:
        rows = list(csv.DictReader(file, delimiter='\t'))
    assert len(rows) == 48
    assert all(row['filepath'].split('/')[-2].replace('_', ' ') in row['title'] for row in rows)
    assert [row['samples_seen'] for row in results['history']] == [4 * 48, 8 * 48]
    assert (results['top1'], results['chance']) == (100, 100 / 3)
    assert Image.open(out / 'zero_shot.png').size == (500, 340)


def test_the_score_follows_the_folders_names(colours, trained_clip, tmp_path):
    """With two of the three classes' images exchanged, only the third class is right."""
    (tmp_path / 'data/val').mkdir(parents=True)
    names = sorted(path.name for path in (colours / 'val').iterdir())
    for name, source in zip(names, [names[1], names[0], names[2]], strict=True):
        (tmp_path / 'data/val' / name).symlink_to(colours / 'val' / source)
    out, results = trained_clip
    start = '--pretrained', results['checkpoint'], '--train-data', out / 'captions.tsv', '--lr', 0
    assert clip(tmp_path / 'data', tmp_path / 'out', *start)['top1'] == pytest.approx(100 / 3)


def test_a_checkpoint_is_pretrained_weights_for_a_dense_config(trained_clip):
    checkpoint = trained_clip[1]['checkpoint']
    arch = open_clip.get_model_config('RDNet-mini')['vision_cfg']['timm_model_kwargs']['arch']
    cfg = read_config('upernet_rdnet_t_ade20k')
    cfg.model.backbone.arch = arch
    set_pretrained(cfg, checkpoint)
    init_default_scope('mmseg')
    backbone = MODELS.build(cfg.model.backbone).eval()
    backbone.init_weights()

    tower, images = mini(checkpoint).visual.trunk, torch.randn(2, 3, 64, 64)
    maps = backbone(images)
    assert len(maps) == 4
    torch.testing.assert_close(tower.finish(3, maps[-1]), tower(images))
    with pytest.raises(UserError, match='does not fit: these are the weights of a custom RDNet'):
        load_backbone(RDNet(arch | {'stem_channels': 48}), checkpoint)


def test_webdataset_shards_and_resuming(colours, tmp_path):
    images = sorted(colours.glob('train/*/*.png'))
    for shard in range(2):
        with tarfile.open(tmp_path / f'{shard}.tar', 'w') as archive:
            for key, image in enumerate(images[shard::2]):
                (tmp_path / 'caption').write_text(f'a photo of {image.parent.name}')
                archive.add(image, f'{key}.png')
                archive.add(tmp_path / 'caption', f'{key}.txt')
    out = tmp_path / 'out'
    shards = '--train-data', tmp_path / '{0..1}.tar', '--train-num-samples', 48
    assert clip(colours, out, *shards)['samples_seen'] == 48
    first = (out / 'run_1/checkpoints/epoch_1.pt').read_bytes()
    (out / 'run_2/checkpoints').mkdir(parents=True)  # as a start that failed leaves it
    resumed = clip(colours, out, *shards, '--resume', 'latest', '--epochs', 2)
    assert [row['samples_seen'] for row in resumed['history']] == [48, 96]
    assert resumed['checkpoint'] == str(out / 'run_1/checkpoints/epoch_2.pt')

    fresh = clip(colours, out, *shards, '--seed', 1)
    assert fresh['checkpoint'] == str(out / 'run_3/checkpoints/epoch_1.pt')
    assert (out / 'run_1/checkpoints/epoch_1.pt').read_bytes() == first
    assert not (out / 'captions.tsv').exists()


def test_mistakes_are_refused(colours, tmp_path):
    with pytest.raises(UserError, match='--model RDNet-X is not in OpenCLIP'):
        clip(colours, tmp_path, '--model', 'RDNet-X')
    with pytest.raises(UserError, match='does not fill one step'):
        clip(colours, tmp_path / 'large', '--batch-size', 49)
    (tmp_path / 'commas.csv').write_text('filepath,title\na.png,a dog\n')
    with pytest.raises(UserError, match=r"has \['filepath,title'\]. Set --csv-separator"):
        clip(colours, tmp_path, '--train-data', tmp_path / 'commas.csv')
    (tmp_path / 'captions.tsv').write_text('mine')
    with pytest.raises(UserError, match='pass --overwrite'):
        clip(colours, tmp_path)
    (tmp_path / 'results.json').hardlink_to(tmp_path / 'captions.tsv')
    with pytest.raises(UserError, match='is an input of this command'):
        clip(colours, tmp_path, '--train-data', tmp_path / 'captions.tsv', '--overwrite')
    assert (tmp_path / 'captions.tsv').read_text() == 'mine'


def test_a_damaged_validation_image_is_named(colours, tmp_path):
    (tmp_path / 'cut.png').write_bytes((colours / 'val/grass/0.png').read_bytes()[:200])
    with pytest.raises(UserError, match=r'Cannot read .*cut\.png'):
        LabelledImages({tmp_path / 'cut.png': 'grass'}, torch.nn.Identity())[0]


@pytest.mark.slow
def test_a_short_form_of_the_quick_script_on_two_cpu_ranks(colours, tmp_path):
    torchrun = sys.executable, '-m', 'torch.distributed.run', '--standalone', '--nproc-per-node=2'
    flags = *SHORT, '--batch-size', 6, '--epochs', 8, '--local-loss', '--gather-with-grad'
    shell(*torchrun, SCRIPT, '--data', colours, '--out', tmp_path, *flags, '--device', 'cpu')
    results = json.loads((tmp_path / 'results.json').read_text())
    assert (results['samples_seen'], results['top1']) == (8 * 48, 100)
    assert 'world_size: 2' in (tmp_path / 'run_1/params.txt').read_text()
    assert not (tmp_path / 'run_2').exists()
