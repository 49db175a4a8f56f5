"""Lists of images give the splits that they name, however they were written."""

import pytest

from rdnet_mm.data.split_lists import find_lists, first_release_lists, read_lists
from rdnet_mm.errors import UserError

TRAIN = [f'images/a/my {number}.png' for number in range(8)]
VAL = [f'images/b/my {number}.png' for number in range(4)]


def read(root, images, texts, image_set='Main'):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return read_lists(root, find_lists(root, sorted(texts), image_set), images)


@pytest.mark.parametrize(
    'line',
    [
        '{folder}/my {n}\n',
        './images/{folder}/my {n}.png\r\n\r\n',
        'images\\{folder}\\MY {n}.PNG\n',
        '"C:\\Users\\me\\{folder}\\my {n}.png"\n',
        "'{folder}/my {n}.png', 3\n",
        '/home/me/data/images/{folder}/my {n}.jpg\n',
        'images/{folder}/my {n}.png masks/my 0.png\n',
        '{folder}/my {n}\t1\n',
        '{folder}/my {n}.png;1\n',
    ],
)
@pytest.mark.parametrize('held_out', ['val', 'test'])
def test_any_spelling_gives_the_listed_split(tmp_path, line, held_out):
    texts = {
        f'{split}.txt': '\ufeff' + ''.join(line.format(folder=folder, n=n) for n in range(count))
        for split, folder, count in (('train', 'a', 8), (held_out, 'b', 4))
    }
    splits = dict.fromkeys(TRAIN, 'train') | dict.fromkeys(VAL, held_out)
    assert read(tmp_path, TRAIN + VAL, texts) == (splits, [])


@pytest.mark.parametrize(
    ('entry', 'message'),
    [
        ('b/my 9', "lists 'b/my 9'"),
        ('b/my 7', "lists 'b/my 7'"),  # only a/ has one of that name
        ('my 1', 'any of images/a/my 1.png, images/b/my 1.png'),
    ],
)
def test_an_entry_must_name_one_image(tmp_path, entry, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, TRAIN + VAL, {'train.txt': 'a/my 0', 'val.txt': entry})


def test_a_missing_folder_is_not_replaced_by_another(tmp_path):
    with pytest.raises(UserError, match="lists 'b/my 0'"):
        read(tmp_path, TRAIN, {'train.txt': 'a/my 0', 'val.txt': 'b/my 0'})


def test_unlisted_and_doubly_listed_images_are_named(tmp_path):
    texts = {'train.txt': '1\n2', 'val.txt': '2', 'test.txt': '9'}
    splits, left_out = read(tmp_path, ['1.png', '2.png', '3.png'], texts)
    assert splits == {'1.png': 'train', '2.png': 'val'}
    assert [item.name for item in left_out] == ['2.png', 'test.txt', '3.png']


def test_each_year_of_a_devkit_lists_its_own_images(tmp_path):
    images = [f'{year}/JPEGImages/{n}.jpg' for year in ('VOC2007', 'VOC2012') for n in (1, 2)]
    texts = {
        'VOC2007/ImageSets/Main/trainval.txt': '1',
        'VOC2007/ImageSets/Main/test.txt': '2',
        'VOC2012/ImageSets/Main/train.txt': '2',
        'VOC2012/ImageSets/Main/val.txt': '1',
        'VOC2012/ImageSets/Main/cat_val.txt': '2 -1',
        'VOC2012/ImageSets/Segmentation/train.txt': '1',
        'VOC2012/ImageSets/Segmentation/val.txt': '2',
    }
    assert list(read(tmp_path, images, texts).splits.values()) == ['train', 'test', 'val', 'train']
    segmented = read(tmp_path, images, texts, 'Segmentation').splits
    assert segmented == {images[2]: 'train', images[3]: 'val'}


def test_folds_are_not_chosen_for_the_user(tmp_path):
    texts = {f'fold{n}/{split}.txt': '1' for n in (1, 2) for split in ('train', 'val')}
    with pytest.raises(UserError, match='each of fold1, fold2'):
        read(tmp_path, ['1.png'], texts)


def test_the_first_release_needs_a_validation_list(tmp_path):
    read(tmp_path, ['1.png', '2.png'], {'train.txt': '1', 'test.txt': '2'})
    assert not first_release_lists(tmp_path)
    (tmp_path / 'val.txt').write_text('2')
    assert first_release_lists(tmp_path)['val'] == ['val.txt']
