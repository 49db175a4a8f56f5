import json
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from PIL import Image
from timm.data import ImageNetInfo

from rdnet_mm.engine.build import model_of
from tests.helpers import ROOT, cli, cli_error, last_checkpoint, read_metrics


def analyze(name, *arguments):
    cli('analyze', name, *arguments, '--out', 'out')
    assert Path(f'out/{name}.png').stat().st_size > 3000
    return json.loads(Path(f'out/{name}.json').read_text())


def test_cka_within_and_between(demos, trained):
    models = demos['cls'].config, demos['det'].config, '--weights', trained('cls'), trained('det')
    images = '--images', demos['cls'].root, '--size', 64, '--batch-size', 10
    first, _, between = (np.array(panel['cka']) for panel in analyze('cka', *models, *images))
    assert first.shape == between.shape == (7, 7)
    np.testing.assert_allclose(first.diagonal(), 1)
    assert not np.allclose(between.diagonal(), 1)


@pytest.mark.hub
def test_cka_of_a_timm_model(demos):
    (panel,) = analyze('cka', 'timm/resnet50d.ra2_in1k', '--images', demos['cls'].root / 'val')
    assert panel['blocks'] == '16×16'
    np.testing.assert_allclose(np.array(panel['cka']).diagonal(), 1, rtol=1e-5)


def test_resolution_at_the_usual_size_is_the_test_score(demos, trained):
    cls = demos['cls']
    small, usual = analyze(
        'resolution', cls.config, trained('cls'), '--data-root', cls.root, '--sizes', 32, 64
    )
    assert usual['top-1 (%)'] == pytest.approx(cls.test(trained('cls'))['accuracy/top1'])
    assert 0 < small['memory (MiB)'] < usual['memory (MiB)']


def test_diversity_agrees_with_the_metric(demos, trained):
    config, data = ROOT / 'benchmarks/configs/lcfnet_cifar10.py', ('--data-root', demos['cls'].root)
    cli('train', config, *data, '--work-dir', 'run', '--max-iters', 8, '--total-batch', 8)
    checkpoint = last_checkpoint('run')
    cli('test', config, checkpoint, *data, '--out', 'metrics.json', '--out-item', 'metrics')
    metrics, table = read_metrics('metrics.json'), analyze('diversity', config, checkpoint, *data)
    assert table['top1'] == pytest.approx(metrics['accuracy/top1'])
    for name in 'strength', 'top1_3':
        assert table[name] == pytest.approx(metrics[f'subnets/{name}'])
    assert 'LCFHead' in cli_error('analyze', 'diversity', demos['cls'].config, trained('cls'))


def test_each_shifted_set_has_its_own_classes_and_labels(demos):
    """The model always ranks class 10 first, then 1 (which R has), then 6 (which A and R have)."""
    options = '--cfg-options', 'model.head.num_classes=1000'
    cfg = Config.fromfile(demos['cls'].config)
    cfg.model.head.num_classes = 1000
    state = model_of(cfg).state_dict()
    state['head.fc.weight'].zero_()
    state['head.fc.bias'].zero_()[[10, 1, 6]] = torch.tensor([3.0, 2, 1])
    torch.save(state, 'w.pth')

    synset = ImageNetInfo().label_names()
    folders = dict(
        imagenet=[synset[10], synset[0]],
        v2=['10', '2', '1', '100'],
        a=[synset[6]],
        r=[synset[1], synset[6]],
        sketch=[synset[1]],
        objectnet=['images/fish', 'images/bird', 'images/unmatched'],
    )
    for name, classes in folders.items():
        for folder in classes:
            Path(name, folder).mkdir(parents=True)
            Image.new('RGB', (70, 50)).save(Path(name, folder, 'x.png'))
    mappings = dict(
        folder_to_objectnet_label=dict(fish='Fish', bird='Bird', unmatched='Other'),
        objectnet_to_imagenet_1k=dict(Fish='ray, stingray; goldfish', Bird='hen'),
        pytorch_to_imagenet_2012_id={'1': 2, '6': 0, '8': 1},
    )
    Path('objectnet/mappings').mkdir()
    for name, mapping in mappings.items():
        Path(f'objectnet/mappings/{name}.json').write_text(json.dumps(mapping))
    Path('objectnet/mappings/imagenet_to_label_2012_v2').write_text(
        'ray, stingray\nhen\ngoldfish\n'
    )

    model = demos['cls'].config, 'w.pth'
    scores = analyze('robustness', *model, *(f'--{name}={name}' for name in folders), *options)
    assert scores == {
        'ImageNet': 50,
        'V2': 25,
        'ObjectNet': 50,
        'A': 100,
        'Sketch': 0,
        'R': 50,
        'Avg shift': 45,
    }
    assert 'not classes of this set' in cli_error(
        'analyze', 'robustness', *model, '--a', 'imagenet'
    )


def test_classes_in_another_order_are_matched_by_name(demos, trained):
    cls = demos['cls']
    Path('reordered.py').write_text(
        f'_base_ = {str(cls.config)!r}\n'
        "folders = dict(_delete_=True, type='ClassFolderDataset', split='val')\n"
        "folders['metainfo'] = dict(classes=['triangle', 'disc', 'square'])\n"
        "folders['pipeline'] = _base_.test_dataloader.dataset.pipeline\n"
        'test_dataloader = dict(dataset=folders)'
    )
    flags = trained('cls'), '--data-root', cls.root, '--sizes', 64
    (usual,), (other,) = (analyze('resolution', c, *flags) for c in (cls.config, 'reordered.py'))
    assert other['top-1 (%)'] == usual['top-1 (%)']


def test_a_data_root_among_the_cfg_options_reaches_the_data_sets(demos, trained):
    model = demos['cls'].config, trained('cls'), '--sizes', 64
    (row,) = analyze('resolution', *model, '--cfg-options', f'data_root={demos["cls"].root}')
    assert row['top-1 (%)'] == pytest.approx(demos['cls'].test(trained('cls'))['accuracy/top1'])
