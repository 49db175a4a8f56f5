"""Labels that we cannot read are never taken for class folders, and strays do not hide those."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rdnet_mm.data.survey import Hints, survey
from rdnet_mm.errors import UserError
from tests.label_files import voc

NAMES = [f'day{day}/{day}{n}' for day in (1, 2) for n in range(5)]
BOX = {'x': 1, 'y': 1, 'width': 4, 'height': 4}
#: A file's path and text. With `{}` in its path, each image has one.
UNREAD = {
    'kitti': ('label_2/{}.txt', 'Car 0.00 0 -1.5 1 1 5 5 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5'),
    'dota': ('{}.txt', 'gsd:0.1\n1 1 5 1 5 5 1 5 plane 0'),
    'icdar': ('{}_gt.txt', '1,1,5,1,5,5,1,5,word'),
    'supervisely': ('{}.png.json', json.dumps({'size': {}, 'objects': [{'classTitle': 'car'}]})),
    'matlab': ('groundTruth/{}.mat', 'MATLAB'),
    'numpy': ('{}_mask.npy', 'NUMPY'),
    'nifti': ('seg/{}_other.nii.gz', ''),
    'cvat': ('annotations.xml', '<annotations><image name="10.png"><box/></image></annotations>'),
    'via': ('via.json', json.dumps({'10.png': {'regions': [{'shape_attributes': BOX}]}})),
    'createml': (
        'all.json',
        json.dumps([{'image': '10.png', 'annotations': [{'coordinates': BOX}]}]),
    ),
    'label studio': (
        'export.json',
        json.dumps(
            [{'annotations': [{'result': [{'value': {**BOX, 'rectanglelabels': ['car']}}]}]}]
        ),
    ),
    'boxes': ('boxes.csv', 'filename,class,xmin,ymin,xmax,ymax\n10.png,car,1,1,5,5\n'),
    'no header': ('all.csv', 'day1/10.png,1,1,5,5,car\nday1/11.png,1,1,5,5,car\n'),
    'run lengths': ('train.csv', 'ImageId,EncodedPixels\n10.png,1 3 9 3\n'),
    'keras': ('_annotations.txt', '10.png 1,1,5,5,0\n'),
    'geojson': ('fields.geojson', '{}'),
    'tfrecord': ('train.record-00000-of-00002', ''),
}
STRAYS = {
    'README.txt': 'Two classes, as in day1/10.png.',
    'LICENSE.txt': 'CC BY 4.0',
    'day1/10.txt': 'This one is blurred.',
    'metadata.json': json.dumps({'name': 'days', 'images': 10, 'categories': ['day1', 'day2']}),
    'sizes.csv': 'file,width,height,bands,bytes\nday1/10.png,8,8,3,99\nday1/11.png,8,8,3,99\n',
    '{}.png.aux.xml': '<PAMDataset/>',
    '{}.xmp': '<x:xmpmeta/>',
}


def write(path, content):
    for name in NAMES if '{}' in path else ['']:
        file = Path('data', path.replace('{}', name))
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            file.write_text(content)
        else:
            Image.fromarray(content()).save(file)


def photo(rng=np.random.default_rng(0)):  # noqa: B008
    return rng.integers(0, 256, (8, 8, 3), np.uint8)


def mask():
    return np.eye(8, dtype=np.uint8)


@pytest.mark.parametrize('kind', UNREAD)
def test_unread_labels_are_named_and_task_overrides(kind):
    write('{}.png', photo)
    write(*UNREAD[kind])
    with pytest.raises(UserError, match='COCO, YOLO, Pascal VOC') as error:
        survey(Path('data'), Hints())
    assert UNREAD[kind][0].replace('{}', NAMES[0]) in str(error.value)
    assert survey(Path('data'), Hints('cls', skip_unlabelled=True)).classes == ['day1', 'day2']


def test_stray_files_do_not_block_class_folders():
    write('{}.png', photo)
    for stray in STRAYS.items():
        write(*stray)
    found = survey(Path('data'), Hints())
    assert (found.classes, found.images) == (['day1', 'day2'], {'train': 8, 'val': 2})


def test_masks_in_a_folder_of_an_unknown_name_are_not_a_class():
    for n in range(5):
        write(f'images/{n}.png', photo)
        write(f'1st_manual/{n}.png', mask)
    with pytest.raises(UserError, match='If its masks are in 1st_manual/'):
        survey(Path('data'), Hints())


def test_a_folder_of_unreadable_images_says_what_they_are():
    write('{}.dcm', '')
    with pytest.raises(UserError, match=r'day1/10.dcm, but DICOM files are not read'):
        survey(Path('data'), Hints())


def test_a_devkit_with_boxes_and_masks_asks_or_mentions_the_few_masks():
    corners = '<xmin>1</xmin><ymin>1</ymin><xmax>6</xmax><ymax>6</ymax>'
    box = f'<annotation><object><name>car</name><bndbox>{corners}</bndbox></object></annotation>'
    write('VOC2012/JPEGImages/{}.jpg', photo)
    write('VOC2012/Annotations/{}.xml', box)
    write(f'VOC2012/SegmentationClass/{NAMES[0]}.png', mask)
    found = survey(Path('data'), Hints())
    assert (found.task, found.classes) == ('det', ['car'])
    assert '1 image(s) have a mask too' in found.notes[-1]

    write('VOC2012/SegmentationClass/{}.png', mask)
    with pytest.raises(UserError, match=r'and Pascal VOC labels\. Pass `--task seg` or'):
        survey(Path('data'), Hints())
    assert [survey(Path('data'), Hints(task)).task for task in ('seg', 'det')] == ['seg', 'det']


def test_voc_files_in_a_folder_for_each_day_give_a_detector():
    for day in 'day1', 'day2':
        Path('data', day).mkdir(parents=True)
        for number in range(5):
            Image.new('L', (20, 20 + number), int(day[-1])).save(f'data/{day}/{number}.png')
            text = voc([(1, 2, 3, 8, 9)], ['car', 'bus'], (20 + number, 20))
            Path(f'data/{day}/{number}.xml').write_text(text)
    found = survey(Path('data'), Hints())
    assert (found.task, found.classes, found.counts) == ('det', ['bus'], [8])
