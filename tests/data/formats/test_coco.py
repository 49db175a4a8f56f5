"""COCO files as people export them give the clean file's labels, and score 1.0 when perfect."""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.registry import DATASETS, METRICS
from mmengine.registry import init_default_scope

from rdnet_mm.data.formats.coco import CocoFile
from rdnet_mm.data.shapes import CLASSES
from rdnet_mm.data.survey import Hints, survey
from rdnet_mm.errors import UserError

pytestmark = pytest.mark.stack
ROOT = Path('data')


@pytest.fixture(autouse=True)
def _data(demos):
    init_default_scope('mmdet')
    shutil.copytree(demos['det'].root, ROOT)


def edit(change, splits=('train', 'val')):
    for split in splits:
        coco = json.loads((ROOT / f'{split}.json').read_text())
        change(coco)
        (ROOT / f'{split}.json').write_text(json.dumps(coco))


def build(arguments, classes, root=ROOT):
    pipeline = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations', with_mask=True)]
    options = dict(data_root=str(root), metainfo=dict(classes=classes), test_mode=True)
    return DATASETS.build(dict(arguments, type='CocoFileDataset', pipeline=pipeline, **options))


def load(*arguments):
    dataset = build(*arguments)
    return [dataset[i] for i in range(len(dataset))]


def counted(samples):
    return np.bincount(np.concatenate([s['gt_bboxes_labels'] for s in samples])).tolist()


def score(samples, classes, ann_file, kind='CocoFileMetric'):
    """The mAPs of predicting exactly what was loaded."""
    metric = METRICS.build(dict(type=kind, ann_file=str(ann_file), metric=['bbox', 'segm']))
    metric.dataset_meta = dict(classes=classes)
    for sample in samples:
        labels = torch.as_tensor(sample['gt_bboxes_labels'])
        found = dict(bboxes=sample['gt_bboxes'].tensor, labels=labels, scores=labels * 0 + 0.9)
        found['masks'] = torch.as_tensor(sample['gt_masks'].to_ndarray())
        metric.process({}, [dict(sample, pred_instances=found)])
    scores = metric.evaluate(len(samples))
    return scores['coco/bbox_mAP'], scores['coco/segm_mAP']


def summary(samples, classes):
    return [
        ([classes[i] for i in s['gt_bboxes_labels']], s['gt_bboxes'].tensor, s['gt_masks'].areas)
        for s in samples
    ]


def from_zero(coco):
    for item in coco['images'] + coco['categories'] + coco['annotations']:
        for key in item.keys() & {'id', 'image_id', 'category_id'}:
            item[key] -= 1


def other_ids(coco):
    for category in coco['categories']:
        category['id'] = 9 - category['id']
    for annotation in coco['annotations']:
        annotation['category_id'] = 9 - annotation['category_id']


def bare(coco):
    del coco['info']
    for item in coco['images'] + coco['annotations']:
        for key in item.keys() & {'area', 'iscrowd', 'width', 'height', 'bbox'}:
            del item[key]


def each(kind, change):
    return lambda coco: [change(item) for item in coco[kind]]


def renamed(template):
    return each('images', lambda i: i.update(file_name=template.format(i['file_name'])))


def as_text(kind, *keys):
    def text(value):
        return list(map(text, value)) if isinstance(value, list) else str(value)

    return each(kind, lambda item: item.update({key: text(item[key]) for key in keys}))


CHANGES = {
    'annotations as text': as_text(
        'annotations', 'image_id', 'category_id', 'bbox', 'segmentation', 'area', 'iscrowd'
    ),
    'images as text': as_text('images', 'id', 'width', 'height'),
    'categories as text': as_text('categories', 'id'),
    'ids from 0': from_zero,
    'other ids': other_ids,
    'reversed categories': lambda coco: coco['categories'].reverse(),
    'a background': lambda coco: coco['categories'].insert(0, dict(id=0, name='_background_')),
    'only the essentials': bare,
    'one annotation id': each('annotations', lambda a: a.update(id=1)),
    'stray polygons': each('annotations', lambda a: a['segmentation'].extend([[], [1, 2, 3, 4]])),
    'a flat polygon': each('annotations', lambda a: a.update(segmentation=a['segmentation'][0])),
    'windows paths': renamed('C:\\Users\\me\\{}'),
    'foreign folders': renamed('../export/images/{}'),
}


@pytest.mark.parametrize('splits', [('train', 'val'), ('val',)])
@pytest.mark.parametrize('name', CHANGES)
def test_each_form_gives_the_clean_labels_and_a_perfect_score(name, splits):
    clean = summary(load(dict(ann_file='val.json', data_prefix=dict(img='val')), CLASSES), CLASSES)
    edit(CHANGES[name], splits)
    found = survey(ROOT, Hints())
    assert found.task == 'det' and found.has_masks and set(found.classes) == set(CLASSES)
    samples = load(found.arguments['val'], found.classes)
    assert all('val' in sample['img_path'] for sample in samples)
    for got, expected in zip(summary(samples, found.classes), clean, strict=True):
        assert got[0] == expected[0] and (got[2] == expected[2]).all()
        np.testing.assert_allclose(got[1], expected[1], atol=1e-4)
    assert score(samples, found.classes, ROOT / 'val.json') == (1, 1)


def test_labels_and_the_table_follow_metainfo(capsys):
    arguments, order = dict(ann_file='val.json', data_prefix=dict(img='val')), CLASSES[::-1]
    samples = load(arguments, order)
    names = [[row[0] for row in summary(load(arguments, c), c)] for c in (CLASSES, order)]
    assert names[0] == names[1]
    for sample in samples:  # miss every triangle
        sample['gt_bboxes'].tensor[sample['gt_bboxes_labels'] == 0] = 0
    capsys.readouterr()
    score(samples, order, ROOT / 'val.json')
    table = capsys.readouterr().out
    assert '| triangle | 0.0' in table and '| disc     | 1.0' in table


def test_stock_misses_annotation_0():
    edit(from_zero)
    samples = load(dict(ann_file='val.json', data_prefix=dict(img='val')), CLASSES)
    assert score(samples, CLASSES, ROOT / 'val.json', 'CocoMetric')[0] < 1


def test_boxes_only_means_no_masks_and_a_few_empty_polygons_do_not():
    edit(lambda coco: coco['annotations'][0].update(segmentation=[[]]))
    found = survey(ROOT, Hints())
    assert found.has_masks and 'their boxes only' in found.notes[0]
    assert score(load(found.arguments['val'], CLASSES), CLASSES, ROOT / 'val.json') == (1, 1)
    edit(each('annotations', lambda a: a.pop('segmentation')))
    assert not survey(ROOT, Hints()).has_masks


def test_one_file_is_split_and_scored_on_its_held_out_part():
    (ROOT / 'val.json').unlink()
    found = survey(ROOT, Hints())
    train, val = (load(found.arguments[split], CLASSES) for split in ('train', 'val'))
    assert found.images == dict(train=10, val=2) and (len(train), len(val)) == (10, 2)
    assert not {s['img_id'] for s in train} & {s['img_id'] for s in val}
    assert counted(train) == found.counts
    assert score(val, CLASSES, ROOT / 'train.json') == (1, 1)


def test_a_misspelt_class_is_named_with_a_guess():
    with pytest.raises(UserError, match="Is 'sqare' its 'square'"):
        survey(ROOT, Hints(classes=['disc', 'sqare']))
    edit(lambda coco: coco['categories'][1].update(name='sqare'), ['val'])
    with pytest.raises(UserError, match=r"val\.json uses 'sqare'.*--classes"):
        survey(ROOT, Hints())
    with pytest.raises(UserError, match="Is 'square' its 'sqare'"):
        load(dict(ann_file='val.json', data_prefix=dict(img='val')), CLASSES)


def test_duplicate_names_are_refused_unless_joined():
    edit(lambda coco: coco['categories'][2].update(name='disc'))
    with pytest.raises(UserError, match=r'several categories are called disc.*--classes'):
        survey(ROOT, Hints())
    found = survey(ROOT, Hints(classes=['disc', 'square']))
    samples = load(found.arguments['val'], found.classes)
    annotations = json.loads((ROOT / 'val.json').read_text())['annotations']
    assert sum(len(sample['instances']) for sample in samples) == len(annotations)


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (lambda coco: coco['images'][0].update(file_name='gone.png'), r'not in data/train: gone'),
        (lambda coco: coco['images'][0].update(width=50), r'0000\.png is 96×96, but its entry'),
        (lambda coco: coco['images'][0].update(id=2), 'several images share the id 2'),
        (lambda coco: coco['annotations'][0].update(category_id=7), 'category_id 7'),
        (lambda coco: coco.pop('categories'), 'not a COCO file'),
    ],
)
def test_a_broken_file_is_explained(change, message):
    edit(change, ['train'])
    with pytest.raises(UserError, match=message):
        survey(ROOT, Hints())


@pytest.mark.realdata
def test_labelmes_export_scores_1(real_data):
    root = real_data / 'labelme_coco'
    found = survey(root, Hints())
    assert '_background_' not in found.classes
    samples = load(dict(found.arguments['val'], split=None), found.classes, root)
    assert score(samples, found.classes, root / 'annotations.json') == (1, 1)


def test_objects_exported_as_crowds_are_asked_about():
    edit(lambda coco: [annotation.update(iscrowd=1) for annotation in coco['annotations']])
    with pytest.raises(UserError, match='--crowds objects'):
        survey(ROOT, Hints())
    found = survey(ROOT, Hints(crowds='objects'))
    samples = load(found.arguments['train'], found.classes)
    assert not np.concatenate([sample['gt_ignore_flags'] for sample in samples]).any()


def test_of_two_categories_with_one_name_the_used_one_gives_the_id():
    edit(lambda coco: coco['categories'].insert(0, dict(id=0, name=CLASSES[0])))
    assert CocoFile(ROOT / 'val.json').select(CLASSES, training=True) == [1, 2, 3]


FAULTS = {
    'it has neither a box nor an outline': [],
    'its box has no area': [5, 5, 0, 9],
    'its box has a negative size': [20, 20, -9, -9],
    'a coordinate is not a finite number': [5, None, 9, 9],
    'its box is outside the image': [96, 5, 9, 9],
    'its box is over twice the size of the image': [5, 5, 900, 9],
}


def add_box(box, **more):
    added = dict(id=999, image_id=1, category_id=1, bbox=box, **more)
    edit(lambda coco: coco['annotations'].append(added))


@pytest.mark.parametrize('reason', FAULTS)
def test_an_unusable_box_is_named_and_left_out_of_new_training_and_scoring(reason):
    clean = survey(ROOT, Hints())
    add_box(FAULTS[reason])
    found = survey(ROOT, Hints())
    assert found.counts == clean.counts
    assert [(item.name[:14], item.reason) for item in found.left_out] == 2 * [
        ('annotation 999', reason)
    ]
    assert build(found.arguments['train'], CLASSES).left_out == found.left_out[:1]
    samples = load(found.arguments['train'], CLASSES)
    assert counted(samples) == found.counts
    assert score(samples, CLASSES, ROOT / 'train.json') == (1, 1)


def test_a_box_under_a_pixel_wide_is_not_trained_on_but_scores_as_in_stock():
    add_box([5, 5, 0.5, 9], segmentation=[[5, 5, 5.5, 5, 5.5, 14]], area=2.25, iscrowd=0)
    found = survey(ROOT, Hints())
    assert 'under a pixel' in found.left_out[0].reason
    samples = load(found.arguments['val'], CLASSES)
    stock = score(samples, CLASSES, ROOT / 'val.json', 'CocoMetric')
    assert score(samples, CLASSES, ROOT / 'val.json') == stock < (1, 1)


def test_an_object_marked_ignore_is_neither_trained_on_nor_missed():
    clean = survey(ROOT, Hints())
    add_box([1, 1, 3, 3], ignore=1)
    assert survey(ROOT, Hints()).counts == clean.counts
    samples = load(clean.arguments['val'], CLASSES)
    assert samples[0]['gt_ignore_flags'][-1]
    assert score(samples, CLASSES, ROOT / 'val.json') == (1, 1)


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (lambda n, x, y, w, h: [x / 96, y / 96, w / 96, h / 96], 'look normalised'),
        (lambda n, x, y, w, h: [x, y, x + w, y + h], 'look like corners'),
        (lambda n, x, y, w, h: [x, y, w * (n % 2), h], 'because its box has no area'),
    ],
)
def test_many_wrong_boxes_are_an_error_that_says_how(change, message):
    edit(each('annotations', lambda a: a.update(bbox=change(a['id'], *a['bbox']))))
    with pytest.raises(UserError, match=message):
        survey(ROOT, Hints())
    arguments = dict(ann_file='train.json', data_prefix=dict(img='train'))
    assert message in build(arguments, CLASSES).problems[0]


def test_images_with_no_entry_or_no_annotation_and_other_classes_are_named():
    shutil.copy(ROOT / 'train/0000.png', ROOT / 'train/stray.png')
    edit(
        lambda c: c.update(annotations=[a for a in c['annotations'] if a['image_id'] != 1]),
        ['train'],
    )
    annotations = json.loads((ROOT / 'train.json').read_text())['annotations']
    found = survey(ROOT, Hints(classes=CLASSES[:1], skip_unlabelled=True))
    left_out = build(found.arguments['train'], found.classes).left_out
    assert left_out == found.left_out[: len(left_out)]
    assert [item.name for item in left_out if item.unit == 'file'] == [
        'train/stray.png',
        '0000.png',
    ]
    assert len(left_out) - 2 + found.counts[0] == len(annotations)
    assert found.images['train'] == 11


def test_a_config_with_no_record_of_its_draw_keeps_the_first_releases_split():
    arguments = dict(ann_file='train.json', data_prefix=dict(img='train'), split='val', seed=3)
    names = [f'{number:04}.png' for number in range(12)]
    ranked = sorted(names, key=lambda name: sha256(f'3:{name}'.encode()).digest())
    assert {Path(s['img_path']).name for s in load(arguments, CLASSES)} == set(ranked[:2])


def test_lists_beside_one_file_give_its_splits():
    (ROOT / 'val.json').unlink()
    shutil.rmtree(ROOT / 'val')
    (ROOT / 'train.txt').write_text('\n'.join(f'{number:04}' for number in range(5)))
    (ROOT / 'test.txt').write_text('\n'.join(f'{number:04}.png' for number in range(5, 12)))
    found = survey(ROOT, Hints())
    assert (found.images, found.val_source) == (dict(train=5, val=7), 'test')
    assert Path(load(found.arguments['val'], CLASSES)[0]['img_path']).name == '0005.png'


def test_a_missing_validation_image_is_not_taken_from_the_training_folder():
    def bare_names(coco):
        for image in coco['images']:
            image['file_name'] = Path(image['file_name']).name

    edit(bare_names)
    next(ROOT.glob('**/val/*.png')).unlink()
    with pytest.raises(UserError, match='lists images that are not in'):
        survey(ROOT, Hints())
