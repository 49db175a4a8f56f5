"""YOLO, Pascal VOC and LabelMe give COCO's records, as each tool lays them out."""

import json
from base64 import b64encode
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask

from rdnet_mm.data.files import ANY_SUFFIX, list_files
from rdnet_mm.data.formats.coco import CocoFile
from rdnet_mm.data.formats.object_folder import ObjectFolder
from rdnet_mm.data.survey import Hints
from rdnet_mm.data.survey.objects import detection_layout, survey_objects
from rdnet_mm.errors import UserError
from tests.label_files import SUFFIXES, WRITERS, convert, corners, labelme, put, voc, voc_object
from tests.oracle import NAMES, write_data

ROOT, SIZE = Path('data'), (60, 90)
OBJECTS = [(0, 10, 20, 30, 15), (2, 0, 0, 7, 60)]
RECORDS = [('red', [10, 20, 30, 15]), ('blue', [0, 0, 7, 60])]
LISTED = 'names: [red, green, blue]\n'


def add(image, label=None, text=None, objects=OBJECTS):
    """An image of its own colour, and its label file in the format that its suffix stands for."""
    (ROOT / image).parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(image.encode())).integers(0, 255, SIZE, dtype=np.uint8)
    Image.fromarray(noise).save(ROOT / image)
    if label:
        (layout,) = [name for name, suffix in SUFFIXES.items() if label.endswith(suffix)]
        put(ROOT / label, WRITERS[layout](objects, NAMES, SIZE) if text is None else text)


def fill(images, labels, suffix, count, prefix='', **options):
    for name in (f'{prefix}{number}' for number in range(count)):
        add(f'{images}/{name}.png', f'{labels}/{name}{suffix}', **options)


def read(layout, text):
    add('a.png', f'a{SUFFIXES[layout]}', text)
    found = ObjectFolder(ROOT, layout, NAMES).part(['a.png'])
    found.select(NAMES, training=False)
    found.drop_unusable()
    return found


def records(found):
    names = {category['id']: category['name'] for category in found.categories}
    return [(names[a['category_id']], a['bbox']) for a in found.annotations]


def survey(**hints):
    return survey_objects(ROOT, Hints(**hints), list_files(ROOT, ANY_SUFFIX))


def left_out(found):
    return {item.name: item.reason for item in found.left_out}


@pytest.mark.parametrize(
    ('layout', 'outlines'),
    [*((name, False) for name in WRITERS), ('YOLO', True), ('LabelMe', True)],
)
def test_the_same_objects_give_the_same_records(layout, outlines):
    write_data('det', ROOT)
    coco, clean = CocoFile(ROOT / 'val.json'), survey()
    convert(ROOT, layout, outlines)
    found = survey(classes=NAMES)
    assert (found.layout, found.has_masks, found.left_out) == (layout, outlines, [])
    for field in 'images', 'files', 'sizes', 'counts', 'object_sizes', 'val_source':
        assert getattr(found, field) == getattr(clean, field)
    part = ObjectFolder(ROOT, layout).part(found.files['val'])
    assert records(part) == records(coco)
    for key in 'segmentation', 'area', 'iscrowd':
        assert [a[key] for a in part.annotations] == [a[key] for a in coco.annotations]


SAVED = {
    'BOM': lambda text: f'\ufeff{text}',
    'CRLF': lambda text: text.replace('\n', '\r\n'),
    'blank lines': lambda text: '\n' + text.replace('\n', '\n \n') + '\n\n',
    'tabs': lambda text: text.replace(' ', '\t'),
}
SEPARATED = {
    'commas': lambda text: text.replace(' ', ','),
    'commas and spaces': lambda text: text.replace(' ', ', '),
    'decimal commas': lambda text: text.replace('.', ','),
    'semicolons': lambda text: text.replace('.', ',').replace(' ', ';'),
    'a float for the class': lambda text: text.replace('0 ', '0.0 ', 1),
}


@pytest.mark.parametrize(
    ('layout', 'form'),
    [(x, form) for x in WRITERS for form in SAVED] + [('YOLO', f) for f in SEPARATED],
)
def test_a_file_reads_the_same_however_it_was_saved(layout, form):
    text = (SAVED | SEPARATED)[form](WRITERS[layout](OBJECTS, NAMES, SIZE))
    assert records(read(layout, text)) == RECORDS
    assert detection_layout(ROOT, list_files(ROOT, ANY_SUFFIX)) == layout


def ultralytics(settings, file='data.yaml'):
    """Folders whose names do not give the splits away."""
    fill('images/a', 'labels/a', '.txt', 3)
    fill('images/b', 'labels/b', '.txt', 2)
    put(ROOT / 'one.txt', ''.join(f'./images/a/{n}.png\n' for n in range(3)))
    put(ROOT / 'two.txt', ''.join(f'C:\\set\\images\\b\\{n}.png\r\n' for n in range(2)))
    put(ROOT / file, settings)


def roboflow():
    fill('train/images', 'train/labels', '.txt', 3)
    fill('valid/images', 'valid/labels', '.txt', 2)
    entries = 'train: ../train/images\nval: ../valid/images\ntest: ../test/images\n'
    put(ROOT / 'data.yaml', entries + LISTED)
    put(ROOT / 'README.roboflow.txt', 'The data set has 5 images.')


def darknet():
    fill('obj', 'obj', '.txt', 5)
    put(ROOT / 'obj.names', '\ufeffred\r\ngreen\r\nblue\r\n')
    put(ROOT / 'train.txt', ''.join(f'data/obj/{n}.png\n' for n in range(3)))
    put(ROOT / 'valid.txt', ''.join(f'data/obj/{n}.png\n' for n in range(3, 5)))


def devkit():
    fill('JPEGImages', 'Annotations', '.xml', 5, objects=[*OBJECTS, (1, 5, 5, 5, 5)])
    fill('SegmentationClass', 'Annotations', '.xml', 2, objects=[*OBJECTS, (1, 5, 5, 5, 5)])
    put(ROOT / 'ImageSets/Main/train.txt', '0\n1\n2\n')
    put(ROOT / 'ImageSets/Main/val.txt', '3\n4\n')
    put(ROOT / 'ImageSets/Main/red_train.txt', '0 1\n')


LAYOUTS = {
    'path': lambda: ultralytics(f'path: ../sets/mine\ntrain: images/a\nval: images/b/\n{LISTED}'),
    'numbered names': lambda: ultralytics(
        '\ufefftrain: [images/a]\r\nval: /home/me/images/b\r\ntest:\r\n'
        'names:\r\n\t2: blue\r\n\t0: red\r\n\t1: green\r\n'
    ),
    'lists': lambda: ultralytics(f'train: one.txt\nval: two.txt\n{LISTED}', 'cfg/mine.yml'),
    'a list and a folder': lambda: ultralytics(f'train: one.txt\nval: images\\b\n{LISTED}'),
    'roboflow': roboflow,
    'darknet': darknet,
    'devkit': devkit,
}


@pytest.mark.parametrize('name', LAYOUTS)
def test_each_layout_gives_its_splits_and_names(name):
    LAYOUTS[name]()
    found = survey()
    assert (found.images, found.val_source) == (dict(train=3, val=2), 'val')
    counts = dict(zip(found.classes, found.counts, strict=True))
    assert counts == dict(red=3, green=3 * (name == 'devkit'), blue=3)
    masks = ['SegmentationClass/0.png', 'SegmentationClass/1.png']
    assert list(left_out(found)) == (masks if name == 'devkit' else [])


@pytest.mark.parametrize(
    ('file', 'text', 'classes'),
    [
        ('classes.txt', 'red\ngreen\nblue\n', NAMES),
        ('notes.json', json.dumps(dict(categories=[dict(id=2, name='b')])), ('0', '1', 'b')),
        ('data.yaml', 'train: images\nval: images\nnames: [no, 007, on]', ('no', '007', 'on')),
        ('README.txt', 'No names.', ('0', '2')),
    ],
)
def test_a_folder_with_no_splits_is_drawn_and_counts_its_training_part(file, text, classes):
    fill('images', 'labels', '.txt', 10)
    put(ROOT / file, text)
    found = survey()
    assert (found.layout, found.classes, found.val_source) == ('YOLO', list(classes), None)
    assert sum(found.images.values()) == 10 and found.counts[0] == found.images['train'] < 10


def test_classes_name_the_numbers_of_yolo_labels_that_have_no_names():
    fill('images', 'labels', '.txt', 5)
    found = survey(classes=NAMES)
    assert found.counts == [4, 0, 4] and found.arguments['val']['names'] == list(NAMES)
    with pytest.raises(UserError, match='only the classes 0 to 1 have names'):
        survey(classes=NAMES[:2])


def test_a_split_that_is_not_there_is_an_error():
    ultralytics(f'train: images/a\nval: images/c\n{LISTED}')
    with pytest.raises(UserError, match="gives 'images/c' for `val`"):
        survey()


def test_lists_of_names_that_disagree_are_refused():
    roboflow()
    (ROOT / 'data.yaml').unlink()
    put(ROOT / 'train/labels/classes.txt', 'red\ngreen\nblue')
    put(ROOT / 'valid/labels/classes.txt', 'blue\ngreen\nred')
    with pytest.raises(UserError, match='number the classes differently'):
        survey()


def test_a_yolo_image_with_no_labels_is_background_and_takes_no_other_splits_label():
    roboflow()
    add('train/images/empty.png', 'train/labels/empty.txt', '')
    add('train/images/bare.png')
    put(ROOT / 'valid/labels/bare.txt', '1 .5 .5 .2 .2')
    found = survey()
    assert found.images['train'] == 5 and found.counts == [3, 0, 3]
    assert 'train/images/bare.png' in found.notes[0]
    assert list(left_out(found)) == ['valid/labels/bare.txt']
    skipped = survey(skip_unlabelled=True)
    assert skipped.images['train'] == 4 and 'train/images/bare.png' in left_out(skipped)


@pytest.mark.parametrize('suffix', SUFFIXES.values())
def test_many_unlabelled_images_or_stray_labels_are_an_error(suffix):
    fill('pictures', 'boxes', suffix, 5)
    for number in range(6):
        add(f'pictures/bare{number}.png')
    with pytest.raises(UserError, match=r'6 of the 11 train images.*--skip-unlabelled'):
        survey()
    found = survey(skip_unlabelled=True)
    assert sum(found.images.values()) == 5 and len(found.left_out) == 6
    for number in range(3):
        (ROOT / f'pictures/{number}.png').unlink()
    with pytest.raises(UserError, match=r'3 label file\(s\), such as boxes/0'):
        survey(skip_unlabelled=True)


POSES = {
    'visibility': ' .2 .4 2 .3 .5 1',
    'bare points': ' .2 .4 .3 .5',
    'an odd number': ' .2 .4 2 .3 .5 1 0 0 0',
}


@pytest.mark.parametrize(('pose', 'shape'), [*zip(POSES, ([2, 3], [2, 2], [3, 3]), strict=True)])
def test_keypoints_are_never_read_as_a_polygon(pose, shape):
    fill('images', 'labels', '.txt', 5, text=f'0 .3 .5 .3 .2{POSES[pose]}')
    with pytest.raises(UserError, match='kpt_shape'):
        survey()
    put(ROOT / 'data.yaml', f'{LISTED}kpt_shape: {shape}')
    found = survey()
    assert not found.has_masks and found.object_sizes[0] == [(12, 27)]


def test_an_oriented_box_is_an_outline_inside_an_upright_box():
    fill('images', 'labels', '.txt', 5, text='0 .5 .1 .9 .5 .5 .9 .1 .5')
    found = survey()
    assert found.object_sizes[0] == [(48, 72)] and 'oriented boxes' in found.notes[0]


SPREAD = [(x, y) for x in (0.1, 0.4, 0.7) for y in (0.1, 0.4, 0.7)]


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('0 .5 .5 .2 .2 .93', r'Line 1 of data/labels/0\.txt.*Remove a confidence'),
        ('0 .1 .1 .5 .1 .5 .5 .93', 'Remove a confidence'),
        ('0 .5 .5 .2 .2\ncat .5 .5 .2 .2', 'Line 2 .* only numbers'),
        ('0 45 30 20 10', 'in pixels'),
        ('0 10 10 40 10 40 40', 'in pixels'),
        ('\n'.join(f'0 {x} {y} {x + 0.2} {y + 0.2}' for x, y in SPREAD), 'like corners'),
        ('0 .5 .5 .2 .2\n0 .5 .5 0 .2', '4 of 8 objects.* 4 because its box has no area'),
    ],
)
def test_yolo_rows_in_another_form_are_an_error_that_says_so(text, message):
    fill('images', 'labels', '.txt', 5, text=text)
    with pytest.raises(UserError, match=message):
        survey()


def test_voc_parts_floats_difficult_objects_and_corners_at_zero():
    head = voc_object('head', 1, 1, 5, 5).replace('object', 'part')
    more = voc_object('green', 2.5, 3.5, 10, 10, f'{head}<difficult>1</difficult>')
    more += voc_object('red', -1, -1, 11, 11) + '<object><name>red</name></object>'
    found = read('Pascal VOC', voc(OBJECTS, NAMES, SIZE, more=more))
    assert records(found) == [*RECORDS, ('green', [2.5, 3.5, 10, 10]), ('red', [0, 0, 10, 10])]
    assert [a['iscrowd'] for a in found.annotations] == [0, 0, 1, 0]
    assert left_out(found) == {'object 5 of a.xml': 'it has no <bndbox>'}


@pytest.mark.parametrize('layout', ['Pascal VOC', 'LabelMe'])
@pytest.mark.parametrize(
    ('stated', 'is_clear'), [((0, 0), True), ((20, 20), True), ((120, 180), False)]
)
def test_a_wrong_size_is_an_error_unless_the_boxes_show_that_it_is_only_misstated(
    layout, stated, is_clear
):
    found = read(layout, WRITERS[layout](OBJECTS, NAMES, stated))
    assert records(found) == RECORDS
    assert [' is 180×120' in problem for problem in found.problems] == [True] * (not is_clear)


@pytest.mark.parametrize('layout', WRITERS)
def test_exif_rotation_applies_unless_it_is_ignored(layout):
    exif = Image.Exif()
    exif[0x0112] = 6
    for number in range(5):
        put(ROOT / f'{number}{SUFFIXES[layout]}', WRITERS[layout](OBJECTS[:1], NAMES, SIZE))
        Image.effect_noise(SIZE[::-1], 50).save(ROOT / f'{number}.jpg', exif=exif)
    found = survey(ignore_exif=True)
    assert (found.sizes[0], found.object_sizes[0]) == (SIZE, [(15, 30)])
    if layout == 'YOLO':
        assert survey().sizes[0] == SIZE[::-1]
    else:
        with pytest.raises(UserError, match='--ignore-exif'):
            survey()


def test_a_labels_own_name_beats_the_name_inside_it():
    add('a.png', 'a.xml', voc(OBJECTS, NAMES, SIZE, more='<filename>b.png</filename>'))
    add('b.png', 'b.png.xml')
    add('c.png', 'renamed.xml', voc(OBJECTS, NAMES, SIZE, more='<filename>c.png</filename>'))
    pairs = ObjectFolder(ROOT, 'Pascal VOC').labels
    assert pairs == {'a.png': 'a.xml', 'b.png': 'b.png.xml', 'c.png': 'renamed.xml'}
    add('d.png')
    add(
        'd.jpg', 'd.json', labelme(OBJECTS, NAMES, SIZE, imagePath='..\\old\\d.jpg', imageData='AA')
    )
    assert ObjectFolder(ROOT, 'LabelMe').labels == {'d.jpg': 'd.json'}


def shape(kind, points, label='red', **more):
    return dict(label=label, shape_type=kind, points=points, **more)


def painted(pixels, left, top, **more):
    Image.fromarray(pixels).save(png := BytesIO(), 'PNG')
    points = [[left, top], [left + pixels.shape[1] - 1, top + pixels.shape[0] - 1]]
    return shape('mask', points, mask=b64encode(png.getvalue()).decode(), **more)


def test_labelme_shapes():
    steps = np.tri(4, 6, dtype=np.uint8)
    shapes = [
        shape('rectangle', [[40, 20], [10, 35]]),
        shape('circle', [[50, 30], [56, 38]]),
        shape('polygon', corners(1, 2, 4, 4), group_id=0),
        shape('polygon', corners(11, 2, 4, 6), group_id=0),
        shape('polygon', corners(21, 2, 4, 4), 'blue', group_id=0),
        painted(steps, 70, 10),
        painted(steps, 70, 40, group_id=1),
        shape('polygon', corners(80, 40, 5, 5), group_id=1),
        shape('point', [[5, 5]], 'nose', group_id=0),
        shape('linestrip', [[5, 5], [9, 9], [20, 5]]),
    ]
    found = read('LabelMe', labelme([], NAMES, SIZE, more=shapes))
    assert records(found) == [
        ('red', [10, 20, 30, 15]),
        ('red', [40, 20, 20, 20]),
        ('red', [1, 2, 14, 6]),
        ('blue', [21, 2, 4, 4]),
        ('red', [70, 10, 4, 4]),
        ('red', [70, 40, 15, 5]),
    ]
    areas = [450, 100 * np.pi, 40, 16, 10, 35]
    assert [a['area'] for a in found.annotations] == pytest.approx(areas, rel=2e-3)
    assert [a['maskless'] for a in found.annotations] == [True] + [False] * 5
    assert (mask.decode(found.annotations[4]['segmentation'])[10:14, 70:76] == steps).all()
    assert left_out(found) == {
        'shape 9 of a.json': "a 'point' shape has no area",
        'shape 10 of a.json': "a 'linestrip' shape has no area",
    }


def test_chosen_classes_leave_the_others_out_by_name_and_a_misspelling_is_an_error():
    fill('day1', 'day1', '.xml', 5)
    found = survey(classes=['blue'])
    assert found.counts == [4] and len(found.left_out) == 5
    assert left_out(found)['object 1 of day1/0.xml'] == "'red' is not one of the classes"
    with pytest.raises(UserError, match="Is 'bleu' its 'blue'"):
        survey(classes=['red', 'bleu'])


def test_captions_and_tables_beside_class_folders_are_not_labels():
    fill('cat', 'cat', '.txt', 2, text='A cat on 2 mats.')
    fill('dog', 'dog', '.json', 2, text='{"source": "web"}')
    put(ROOT / 'bounding_boxes.txt', '1 60.0 27.0 325.0 304.0')
    assert detection_layout(ROOT, list_files(ROOT, ANY_SUFFIX)) is None


def test_the_fullest_window_is_counted_in_any_split():
    fill('train', 'train', '.xml', 2)
    grid = [(0, x, y, 2, 2) for x in range(40, 88, 4) for y in range(8, 56, 8)]
    fill('val', 'val', '.xml', 1, objects=grid)
    found = survey()
    assert found.most_in_window((16, 32)) == 2 * 8
    assert found.most_in_window((96, 96)) == found.most_objects == len(grid)


def test_coco_is_told_from_other_json_by_its_structure_not_its_names():
    write_data('det', ROOT)
    for file in ROOT.glob('*.json'):
        file.write_text(file.read_text().replace('"red"', '"shapes"'), 'utf-16')
    put(ROOT / 'notes.json', json.dumps(dict(images=12, categories=[dict(id=0, name='red')])))
    assert survey().classes == ['shapes', 'green', 'blue']


def test_names_pair_up_in_any_case_unless_the_case_tells_them_apart():
    add('images/IMG_1.png', 'labels/img_1.txt')
    add('images/a.png', 'labels/a.txt')
    add('images/A.png', 'labels/A.txt')
    assert ObjectFolder(ROOT, 'YOLO').labels == {
        'images/IMG_1.png': 'labels/img_1.txt',
        'images/a.png': 'labels/a.txt',
        'images/A.png': 'labels/A.txt',
    }


def test_files_outside_the_splits_do_not_block_a_folder():
    fill('images/train', 'labels/train', '.txt', 3)
    fill('images/held', 'labels/held', '.txt', 2, 'v')
    add('runs/predict/v0.png', 'runs/predict/labels/v0.txt', '0 .5 .5 .1 .1 .97')
    for name in 'gone.json', 'gone.xml', 'gone.yaml':
        (ROOT / name).symlink_to('nowhere')
    put(ROOT / 'data.yaml', f'Train: images/train\nValidation: images/held\n{LISTED}')
    found = survey()
    assert found.files['val'] == ['images/held/v0.png', 'images/held/v1.png']
    assert left_out(found) == {'runs/predict/v0.png': 'no split lists it'}


def test_names_that_are_not_a_list_are_refused():
    fill('images', 'labels', '.txt', 3)
    put(ROOT / 'data.yaml', 'names:\n  0:red\n  1:green\n  2:blue\n')
    with pytest.raises(UserError, match='Write it as a list'):
        survey()


def test_leaving_out_most_images_is_an_error_but_previews_do_not_count():
    fill('day1', 'day1', '.xml', 3)
    for number in range(3):
        add(f'previews/{number}.png')
        add(f'masks/{number}.png')
    assert len(survey().left_out) == 6
    for number in range(4):
        add(f'day2/new{number}.png')
    with pytest.raises(UserError, match=r'left out: 4, against 3 .*\n  day2/new0\.png'):
        survey()
    assert len(survey(skip_unlabelled=True).left_out) == 10


def test_classes_that_differ_only_in_case_are_refused_unless_listed():
    fill('.', '.', '.xml', 3)
    add('x.png', 'x.xml', (ROOT / '0.xml').read_text().replace('red', 'Red'))
    with pytest.raises(UserError, match='classes Red, red'):
        survey()
    assert survey(classes=['red', 'Red', 'blue']).classes == ['red', 'Red', 'blue']


def test_a_draw_with_no_record_keeps_twins_together():
    for picture in range(5):
        fill('images', 'labels', '.txt', 4, f'p{picture}_jpg.rf.abcdef')
    splits = ObjectFolder(ROOT, 'YOLO').divide(0, None, False).images
    assert len(splits['val']) == 4 and len({name.split('_')[0] for name in splits['val']}) == 1


def test_a_coco_file_that_is_not_read_is_named():
    add('foodstuff/a.png')
    add('foodstuff/b.png')
    for file, image in ('train', 'a'), ('val', 'b'), ('all', 'a'):
        data = dict(
            images=[dict(id=1, file_name=f'{image}.png')],
            annotations=[dict(image_id=1, category_id=1, bbox=[1, 1, 9, 9])],
            categories=[dict(id=1, name='red')],
        )
        put(ROOT / f'foodstuff/{file}.json', json.dumps(data))
    found = survey()
    assert found.files == dict(train=['foodstuff/a.png'], val=['foodstuff/b.png'])
    assert found.notes[0].startswith('foodstuff/all.json is not read')


@pytest.mark.parametrize(
    ('label', 'height', 'message'),
    [(None, 60, 'shape 1 has no label'), ('', 60, 'no label'), ('red', float('inf'), 'infinity')],
)
def test_a_labelme_value_that_means_nothing_is_named(label, height, message):
    shape = dict(label=label, shape_type='Rectangle', points=[[10, 20], [40, 35]])
    with pytest.raises(UserError, match=rf'a\.json .*{message}'):
        read('LabelMe', json.dumps(dict(shapes=[shape], imageHeight=height)))
    corrected = json.dumps(dict(shapes=[{**shape, 'label': 'red'}]))
    assert records(read('LabelMe', corrected)) == RECORDS[:1]
