"""What the network gets from the configs that `new` writes, for images that are not photos."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import torch
from mmcv.transforms import LoadImageFromFile
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope
from PIL import Image
from pycocotools import mask as rle

from rdnet_mm.data.survey.pixels import measure_pixels
from rdnet_mm.engine.check import build_datasets
from rdnet_mm.tasks.crops import CropAroundObjects, CropAroundPixels
from rdnet_mm.tasks.transforms import with_our_reader
from tests.helpers import cli, cli_error

rng = np.random.default_rng(0)


def save(path, pixels):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == '.tif':
        tifffile.imwrite(path, pixels)
    elif pixels.shape[2:] == (4,):
        Image.fromarray(pixels).save(path)
    else:
        cv2.imwrite(str(path), pixels[..., ::-1] if pixels.ndim == 3 else pixels)


def write_data(task, paint, suffix='tif', size=(128, 128), side=40, boxes=1, counts=(4, 2)):
    """Images that `paint` makes from masks of squares. Returns the images of each split."""
    images = {}
    for split, count in zip(('train', 'val'), counts, strict=True):
        coco = dict(images=[], annotations=[], categories=[dict(id=1, name='thing')])
        for i in range(count):
            mask, name = np.zeros(size, 'u1'), f'{split[0]}{i}.{suffix}'
            for _ in range(boxes):
                y, x = (int(rng.integers(length - side)) for length in size)
                mask[y : y + side, x : x + side] = 1
                coco['annotations'].append(dict(image_id=i, category_id=1, bbox=[x, y, side, side]))
            coco['images'].append(dict(id=i, file_name=name, height=size[0], width=size[1]))
            folder = {'seg': f'images/{split}', 'det': split, 'cls': f'{split}/{"ab"[i % 2]}'}[task]
            images.setdefault(split, {})[name] = pixels = paint(mask)
            save(f'data/{folder}/{name}', pixels)
            if task == 'seg':
                save(f'data/masks/{split}/{Path(name).stem}.png', mask)
        if task == 'det':
            Path(f'data/{split}.json').write_text(json.dumps(coco))
    return images


def new(*flags):
    cli('new', 'data', '--backbone', 'lcfnet_s', '--out', 'new.py', *flags)
    return Config.fromfile('new.py')


def network_input(cfg, split='val'):
    """The first sample of a split as the backbone gets it, (H, W, bands), and its file's name."""
    sample = build_datasets(cfg, [split])[split][0]
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        settings = cfg.model.get('data_preprocessor') or cfg.data_preprocessor
        preprocess = MODELS.build({'type': 'ClsDataPreprocessor', **settings})
    batch = preprocess({key: [value] for key, value in sample.items()})
    return batch['inputs'][0].permute(1, 2, 0).numpy(), Path(sample['data_samples'].img_path).name


def noise(mask, bands):
    return rng.integers(0, 20, (*mask.shape, bands))


def twelve_bit(mask):
    return (60 * mask + noise(mask, 1)[..., 0] + 1000).astype('u2')


def photo(mask):
    return (100 * mask[..., None] + noise(mask, 3)).astype('u1')


PAINTS = {
    '12 bits': (twelve_bit, 'png'),
    '16-bit colour': (lambda m: rng.integers(65536, size=(*m.shape, 3), dtype='u2'), 'png'),
    'signed': (lambda m: (noise(m, 2) - 1000 * m[..., None].astype(int)).astype('i2'), 'tif'),
    'tagged RGBA': (lambda m: np.dstack([photo(m), 60 * m]), 'tif'),
    'infrared in a PNG': (lambda m: np.dstack([photo(m), 60 * m]), 'png'),
    'float': (lambda m: (noise(m, 5) * np.arange(1, 6) / 1e4).astype('f4'), 'tif'),
}


@pytest.mark.stack
@pytest.mark.parametrize(
    ('task', 'kind'), [*(('seg', kind) for kind in PAINTS), ('det', 'float'), ('det', '12 bits')]
)
def test_every_band_arrives_normalised_by_its_own_mean_and_std(task, kind, capsys):
    images = write_data(task, *PAINTS[kind])
    cfg = new('--scale', 'native')
    training = np.stack([np.atleast_3d(pixels) for pixels in images['train'].values()]).astype('f8')
    got, name = network_input(cfg)
    mean, std = training.mean(axis=(0, 1, 2)), training.std(axis=(0, 1, 2))
    np.testing.assert_allclose(got, (np.atleast_3d(images['val'][name]) - mean) / std, atol=1e-4)
    assert cfg.model.backbone.get('in_channels', 3) == len(mean)
    assert f'from {training.min():g} to {training.max():g}' in capsys.readouterr().out


@pytest.mark.parametrize('task', ['seg', 'det', 'cls'])
@pytest.mark.parametrize('bands', [1, 130])
def test_augmentation_keeps_the_values_of_any_number_of_bands(task, bands):
    levels = 1000 + 50 * np.arange(bands)
    write_data(task, lambda m: (levels + 4 * m[..., None]).astype('u2'), size=(160, 160), side=80)
    cfg = new('--scale', 'fit')
    for dataset in build_datasets(cfg, ['train', 'val']).values():
        inputs = dataset[0]['inputs'].flatten(1)
        assert len(inputs) == bands and (inputs - torch.tensor(levels)[:, None] - 2).abs().max() < 3


def test_missing_pixels_do_not_reach_the_statistics_or_the_network():
    def paint(mask):
        pixels = np.dstack([5 + 2.0 * mask] * 2).astype('f4')
        pixels[0], pixels[1] = np.nan, -9999
        return pixels

    images = write_data('seg', paint)
    cfg = new()
    valid = np.stack(list(images['train'].values()))[:, 2:].astype('f8')
    assert cfg.model.data_preprocessor.mean == pytest.approx([valid.mean()] * 2)
    assert abs(network_input(cfg)[0][:2]).max() < 1e-5


@pytest.mark.parametrize(('lowest', 'no_data'), [(8000, [0]), (1, [])])
def test_a_no_data_tag_of_0_counts_unless_real_pixels_come_near_it(lowest, no_data):
    pixels = rng.integers(lowest, lowest + 500, (2, 64, 64), 'u2')
    pixels[:, :20] = 0
    for i, image in enumerate(pixels):
        tifffile.imwrite(f'{i}.tif', image, extratags=[(42113, 's', 0, '0')])
    stats = measure_pixels([Path('0.tif'), Path('1.tif')], 64 * 64)
    assert stats.bands.no_data == no_data
    assert stats.mean == pytest.approx([pixels[:, 20:].mean()])


def test_cut_outs_are_photos():
    alpha = cv2.GaussianBlur(np.pad(np.full((32, 32), 255, 'u1'), 16), (5, 5), 0)
    save('a.png', np.dstack([photo(alpha // 255), alpha]))
    assert measure_pixels([Path('a.png')], 64 * 64) is None


def test_a_stock_step_that_reads_with_tifffile_keeps_its_bands():
    save('a.tif', pixels := noise(np.eye(32), 5).astype('u2'))
    step = with_our_reader(LoadImageFromFile(imdecode_backend='tifffile'))
    assert np.array_equal(step(dict(img_path='a.tif'))['img'], pixels)


@pytest.mark.parametrize('kind', ['12 bits', 'tagged RGBA', 'float'])
def test_a_photo_config_is_refused_before_it_loses_data(demos, kind, capsys):
    paint, _ = PAINTS[kind]
    write_data('seg', photo, 'png', size=(96, 96))
    save('odd.tif', paint(np.eye(96, dtype='u1')))
    Path('odd.tif').rename('data/images/train/t1.png')
    assert '1 problem(s)' in cli_error('check', demos['seg'].config, '--data-root', 'data')
    assert 't1.png' in capsys.readouterr().out
    assert 't1.png' in demos['seg'].train_error('--data-root', 'data')
    assert 'same bands' in cli_error('new', 'data', '--out', 'new.py')


def test_photos_may_have_alpha_cmyk_or_16_bits():
    images = write_data('cls', lambda m: rng.integers(256, size=(*m.shape, 3), dtype='u1'), 'png')
    save('data/val/a/v0.png', images['val']['v0.png'].astype('u2') * 256 + 99)
    save('data/train/a/t0.png', images['train']['t0.png'].astype('u2') * 256 + 99)
    Image.open('data/train/b/t1.png').convert('RGBA').save('data/train/b/t1.png')
    Image.open('data/train/a/t2.png').convert('CMYK').save('data/train/a/cmyk.jpg')
    cfg = new()
    cli('check', 'new.py')
    got, _ = network_input(cfg)
    save('data/val/a/v0.png', images['val']['v0.png'])
    assert np.array_equal(got, network_input(cfg)[0])


def test_an_imagenet_config_reads_16_bits_alike_in_training_and_testing():
    from rdnet_mm.cfg.read import read_config
    from rdnet_mm.engine.training.runner import RecipeRunner

    pixels = rng.integers(65536, size=(32, 32), dtype='u2')
    save('data/a/0.png', pixels)
    cfg = read_config('rdnet_t_in1k')
    for loader in cfg.train_dataloader, cfg.test_dataloader:
        dataset = dict(type='CustomDataset', data_root='data', pipeline=loader.dataset.pipeline[:1])
        with DefaultScope.overwrite_default_scope('mmpretrain'):
            built = RecipeRunner.build_dataloader(
                dict(dataset=dataset, sampler=dict(type='DefaultSampler'))
            )
        assert np.array_equal(built.dataset[0]['img'], np.dstack([pixels >> 8] * 3))


@pytest.mark.parametrize(
    ('task', 'data', 'native'),
    [
        ('det', dict(suffix='jpg', size=(3000, 3000), side=10), True),
        ('det', dict(suffix='jpg', size=(1500, 2000), side=300), False),
        ('det', dict(suffix='jpg', size=(640, 640), side=30), False),  # as Roboflow resizes photos
        ('seg', dict(suffix='png', size=(256, 256), side=12), True),
        ('seg', dict(suffix='png', size=(360, 480), side=12), False),
        ('seg', dict(suffix='tif', size=(1500, 2000), side=100), True),
        ('seg', dict(suffix='png', size=(1500, 2000), side=700, paint=twelve_bit), False),  # X-ray
    ],
)
def test_the_scale_follows_the_data(task, data, native, capsys):
    write_data(task, **{'paint': lambda mask: 200 * mask, **data}, counts=(2, 1))
    cfg = new()
    assert f'Scale: {"native" if native else "fit"}' in capsys.readouterr().out
    datasets = build_datasets(cfg, ['train', 'val'])
    steps = [step.type for step in cfg.val_dataloader.dataset.pipeline]
    assert ('Resize' not in steps) == native
    if native:
        assert datasets['val'][0]['inputs'].shape[1:] == data['size']
        assert max(datasets['train'][0]['inputs'].shape[1:]) <= 512


def test_anchors_match_small_objects_and_stay_for_ordinary_ones():
    write_data('det', lambda mask: 200 * mask, 'png', size=(1600, 1600), side=10, counts=(2, 1))
    anchors = new().model.rpn_head.anchor_generator
    assert anchors.scales[0] * anchors.strides[0] == 10
    write_data('det', lambda mask: 200 * mask, 'png', size=(480, 640), side=90, counts=(2, 1))
    anchors = new().model.rpn_head.anchor_generator
    assert anchors.scales == [8] and anchors.ratios == [0.5, 1, 2]


def test_a_classifier_sees_both_ends_of_a_tall_image():
    def paint(mask):
        pixels = np.zeros((*mask.shape, 3), 'u1')
        pixels[:24, :, 0] = pixels[-24:, :, 2] = 255
        return pixels

    write_data('cls', paint, 'png', size=(256, 64))
    for dataset in build_datasets(new(), ['train', 'val']).values():
        for sample in (dataset[0]['inputs'] for _ in range(10)):
            assert sample[2, 0].min() > 200 and sample[0, -1].min() > 200
    assert '--scale native is for' in cli_error('new', 'data', '--out', 'a.py', '--scale', 'native')


@pytest.mark.parametrize('as_polygon', [True, False])
def test_a_crop_keeps_its_objects_where_their_pixels_are(as_polygon):
    from mmdet.datasets.transforms import LoadAnnotations

    image, instances = np.zeros((300, 400, 1), 'u1'), []
    for value, (x, y) in enumerate([(5, 5), (200, 100), (230, 120), (380, 280)], start=1):
        image[y : y + 12, x : x + 16] = value
        code = rle.encode(np.asfortranarray(image[..., 0] == value))
        outline = [[x, y, x + 16, y, x + 16, y + 12, x, y + 12]]
        outline = outline if as_polygon else {**code, 'counts': code['counts'].decode()}
        box = [x, y, x + 16, y + 12]
        instances.append(dict(bbox=box, bbox_label=value, ignore_flag=0, mask=outline))
    for _ in range(50):
        crop = CropAroundObjects((48, 64), prob=1)(dict(img=image, instances=instances))
        crop = LoadAnnotations(with_mask=True, box_type=None)(crop)
        pixels, labels = crop['img'][..., 0], crop['gt_bboxes_labels'].tolist()
        assert labels == [value for value in range(1, 5) if (pixels == value).sum() >= 48] != []
        for label, box, mask in zip(labels, crop['gt_bboxes'], crop['gt_masks'], strict=True):
            rows, columns = (pixels == label).nonzero()
            assert box.tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            assert np.array_equal(mask, pixels == label)


def test_crops_of_a_mask_find_a_rare_class():
    mask = np.zeros((3000, 3000), 'u1')
    mask[2000:2010, 100:110] = 1
    np.random.seed(0)
    sample = dict(img=mask[..., None], gt_seg_map=mask, seg_fields=['gt_seg_map'])
    crops = [CropAroundPixels((128, 128))(dict(sample)) for _ in range(100)]
    assert all(np.array_equal(crop['img'][..., 0], crop['gt_seg_map']) for crop in crops)
    assert 25 <= sum(crop['gt_seg_map'].any() for crop in crops) <= 50  # 0.75 × one class of two
