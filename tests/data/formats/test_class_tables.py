"""A CSV file of images and classes gives the samples that class folders give."""

from pathlib import Path

import numpy as np
import pytest
from mmpretrain.registry import DATASETS
from PIL import Image

from rdnet_mm.data.survey import Hints, survey
from rdnet_mm.errors import UserError

ROOT = Path('data')
NAMES = 'cat', 'dog, wild', 'émeu'
TRUTH = {f'im{i}': NAMES[i % 3] for i in range(12)}


def write_images(layout='images/{stem}.png'):
    for i, (stem, name) in enumerate(TRUTH.items()):
        path = ROOT / layout.format(stem=stem, name=name, split='val' if i >= 9 else 'train')
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(i).integers(256, size=(8, 8), dtype='u1')).save(path)


def write_table(header, row, file='labels.csv', numbers=range(12), end='\n'):
    lines = [header] if header else []
    for i in numbers:
        cells = dict(stem=f'im{i}', name=NAMES[i % 3], label=[2, 10, 1][i % 3], i=i)
        hot = ', '.join(str(int(i % 3 == label)) for label in range(3))
        lines.append(row.format(**cells, hot=hot, split='valid' if i >= 9 else 'train'))
    (ROOT / file).write_bytes(end.join(lines).encode())


def read(**hints):
    """The survey, and by split the class of each image as the data set gives it."""
    found, splits = survey(ROOT, Hints(**hints)), {}
    for split, arguments in found.arguments.items():
        options = dict(data_root=str(ROOT), metainfo=dict(classes=found.classes))
        dataset = DATASETS.build(dict(arguments, type='ClassFolderDataset', **options))
        infos = map(dataset.get_data_info, range(len(dataset)))
        splits[split] = {Path(i['img_path']).stem: found.classes[i['gt_label']] for i in infos}
        assert dataset.left_out == found.left_out
    assert found.counts == [list(splits['train'].values()).count(c) for c in found.classes]
    stated = {Path(file).stem: name for file, name in found.file_classes.items()}
    assert stated == classes_of(splits)
    return found, splits


def classes_of(splits):
    return {stem: name for own in splits.values() for stem, name in own.items()}


@pytest.mark.parametrize(
    ('header', 'row', 'end'),
    [
        ('image,label', 'images/{stem}.png,"{name}"', '\n'),
        ('', '{stem}.png,"{name}"', '\n'),
        ('', '{name};{stem}', '\n'),
        ('\ufeffClass;File Name', '{name};images\\{stem}.png', '\r\n\r\n'),
        ('\timage_id\twidth\tcategory', '{i}\t{stem}\t8\t{name}', '\n'),
        ('My animals\nphoto, kind', '"C:\\Users\\me\\images\\{stem}.PNG", "{name}"', '\n'),
        ('id;path;class_id;class_name', '{i};./images/{stem}.png;{label};{name}', '\n'),
        ('filename, cat, "dog, wild", émeu', '{stem}.png, {hot}', '\n'),
    ],
)
def test_each_way_of_saving_a_table(header, row, end):
    write_images()
    write_table(header, row, end=end)
    found, splits = read()
    assert (found.task, found.classes, found.left_out) == ('cls', list(NAMES), [])
    assert classes_of(splits) == TRUTH and sorted(splits['val'].values()) == list(NAMES)


@pytest.mark.parametrize('kind', ['class folders', 'column', 'files', 'lists', 'txt', 'Roboflow'])
def test_each_way_of_giving_the_splits(kind):
    layouts = {'class folders': '{split}/{name}/{stem}.png', 'Roboflow': '{split}/{stem}.png'}
    write_images(layouts.get(kind, 'images/{stem}.png'))
    if kind == 'column':
        write_table('set;image;label', '{split};{stem};{name}')
    elif kind in ('lists', 'txt'):
        write_table('image;label', '{stem};{name}')
    for split, numbers in ('train', range(9)), ('val', range(9, 12)):
        if kind == 'files':
            write_table('image;label', '{stem};{name}', f'{split}.csv', numbers)
        elif kind == 'lists':
            write_table('image', '{stem}.png', f'{split}.csv', numbers)
        elif kind == 'txt':
            write_table('', '{stem}', f'{split}.txt', numbers)
        elif kind == 'Roboflow':
            header = 'filename, cat, "dog, wild", émeu'
            write_table(header, '{stem}.png, {hot}', f'{split}/_classes.csv', numbers)
    items = list(TRUTH.items())
    assert read()[1] == dict(train=dict(items[:9]), val=dict(items[9:]))


def test_numbered_classes_are_in_numeric_order_and_can_be_named():
    write_images()
    write_table('id,level', '{stem},{label}.0')
    assert read()[0].classes == ['1', '2', '10']
    assert classes_of(read(classes=['émeu', 'cat', 'dog, wild'])[1]) == TRUTH
    with pytest.raises(UserError, match='3 numbered classes'):
        read(classes=['a', 'b'])


@pytest.mark.parametrize(
    ('header', 'row', 'last', 'message'),
    [
        ('image;label', '{stem};{name}', 'im0;émeu', r'images/im0.png several classes \(cat, émeu'),
        ('image;label', '{stem};{name}', 'im11;cat;émeu', 'im11.png several classes'),
        ('image;label', '{stem};{name}', 'im11;cat émeu', 'im11.png several classes'),
        ('image;label', '{stem};{name}', 'im11;cat|bird', 'im11.png several classes'),
        ('image;label', '{stem};{name}', 'im11;Cat', 'classes Cat, cat'),
        ('file, a, b, c', '{stem}, {hot}', 'im11, 1, 0, 1', r'several classes \(a, c\)'),
        ('image;label', '{stem};{name}', 'im99;cat', r"'im99' \(line 13\), but data has no such"),
        ('image;label;split', '{stem};{name};{split}', 'im11;cat;2', "Line 13 .* split '2'"),
        ('image;label;split', '{stem};{name};{split}', 'im0;cat;val', 'in train too'),
    ],
)
def test_a_bad_row_is_named(header, row, last, message):
    write_images()
    write_table(header, row, numbers=range(11))
    with (ROOT / 'labels.csv').open('a', encoding='utf-8') as table:
        table.write(f'\n{last}')
    with pytest.raises(UserError, match=message):
        survey(ROOT, Hints())


def test_images_in_no_row_are_left_out_and_many_are_an_error():
    write_images()
    write_table('image;label', '{stem};{name}', numbers=range(11))
    assert [entry.name for entry in read()[0].left_out] == ['images/im11.png']
    write_table('image;label', '{stem};{name}', numbers=range(6))
    with pytest.raises(UserError, match='left out: 6, against 6'):
        read()
    assert len(read(skip_unlabelled=True)[0].left_out) == 6


def test_a_competitions_test_images_and_sample_submission_are_no_labels():
    write_images('{split}/{stem}.png')
    (ROOT / 'val').rename(ROOT / 'test')
    write_table('id;label', '{stem};{name}', 'train.csv', range(9))
    write_table('id', '{stem}', 'test.csv', range(9, 12))
    write_table('id;label', '{stem};cat', 'sample_submission.csv', range(9, 12))
    found, splits = read()
    assert classes_of(splits) == dict(list(TRUTH.items())[:9]) and len(found.left_out) == 3


@pytest.mark.parametrize(
    ('header', 'row'),
    [
        ('file,width,height', '{stem}.png,8,8'),
        ('file,split', '{stem}.png,{split}'),
        ('file,score', '{stem}.png,0.{i}5'),
        ('filename,class,xmin,ymin,xmax,ymax', '{stem}.png,{label},0,0,4,4'),
    ],
)
def test_another_kind_of_table_leaves_the_class_folders_in_force(header, row):
    write_images('{name}/{stem}.png')
    write_table(header, row)
    found, splits = read(task='cls')
    assert classes_of(splits) == TRUTH and 'labels.csv' in found.notes[0]


@pytest.mark.parametrize('in_table', [False, True])
def test_the_images_of_an_unselected_class_are_left_out(in_table):
    write_images('images/{stem}.png' if in_table else '{name}/{stem}.png')
    if in_table:
        write_table('image;label', '{stem};{name}')
    found, splits = read(classes=['émeu', 'cat'])
    assert classes_of(splits) == {stem: name for stem, name in TRUTH.items() if name != NAMES[1]}
    assert {Path(entry.name).stem for entry in found.left_out} == {'im1', 'im4', 'im7', 'im10'}


@pytest.mark.parametrize(
    'content',
    [
        b'file,blurry\nim0.png,1\nim1.png,0\n',
        'who;what\nJürgen;photos\n'.encode('latin-1'),
        'who;what\nJürgen;photos\n'.encode('utf-16'),
    ],
)
def test_a_stray_table_does_not_block_class_folders(content):
    write_images('{name}/{stem}.png')
    (ROOT / 'notes.csv').write_bytes(content)
    assert classes_of(read()[1]) == TRUTH


@pytest.mark.parametrize('encoding', ['latin-1', 'utf-16'])
def test_a_table_of_classes_in_another_encoding_is_named(encoding):
    write_images('{split}_part/{stem}.png')
    rows = ''.join(f'{stem};{name}\n' for stem, name in TRUTH.items())
    (ROOT / 'meta.csv').write_text(f'image;label\n{rows}', encoding)
    with pytest.raises(UserError, match=r'meta\.csv is not UTF-8'):
        read()


def test_a_column_of_unknown_meaning_does_not_overrule_class_folders():
    write_images('{name}/{stem}.png')
    people = {stem: ('Ann', 'Bob')[i % 2] for i, stem in enumerate(TRUTH)}
    rows = ''.join(f'{stem}.png,{person}\n' for stem, person in people.items())
    (ROOT / 'credits.csv').write_text(f'file,photographer\n{rows}')
    with pytest.raises(UserError, match=r'may be the folders .* or the values in credits\.csv'):
        read()
    assert classes_of(read(classes=NAMES)[1]) == TRUTH
    assert classes_of(read(classes=['Ann', 'Bob'])[1]) == people


def test_numbered_classes_take_the_names_of_their_folders():
    write_images('{name}/{stem}.png')
    write_table('path,label', '{stem}.png,{label}', 'index.csv')
    found, splits = read()
    assert classes_of(splits) == TRUTH and found.classes == ['émeu', 'cat', 'dog, wild']


def test_a_folder_beside_the_splits_is_left_out():
    write_images('{split}/{name}/{stem}.png')
    (ROOT / 'pred/pred').mkdir(parents=True)
    Image.new('L', (8, 8)).save(ROOT / 'pred/pred/0.png')
    found, splits = read()
    assert classes_of(splits) == TRUTH and set(splits['val']) == {'im9', 'im10', 'im11'}
    assert [entry.name for entry in found.left_out] == ['pred/pred/0.png']


def test_a_table_with_no_known_class_column_is_named_in_the_refusal():
    write_images('{split}/{stem}.png')
    write_table('id;patient;finding', '{stem};p{i};{name}', 'train.csv')
    with pytest.raises(UserError, match=r'No classes are read from train\.csv.*`label`'):
        read()


def test_a_config_keeps_its_drawn_split_when_a_test_folder_is_added():
    write_images('train/{name}/{stem}.png')
    found, before = read()
    (ROOT / 'test/cat').mkdir(parents=True)
    Image.new('L', (8, 8)).save(ROOT / 'test/cat/new.png')
    assert read(drawn=found.arguments['train']['drawn'])[1] == {**before, 'test': {'new': 'cat'}}
