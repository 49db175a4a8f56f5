"""Every file of a segmentation folder is in a split or is left out with a reason."""

import hashlib
from pathlib import Path

import pytest
from PIL import Image

from rdnet_mm.data.formats.mask_pairs import pair_masks
from rdnet_mm.data.survey import Hints, survey
from rdnet_mm.errors import UserError
from tests.data.formats.mask_files import ROOT, build, picture, samples, save, truth, write

pytestmark = pytest.mark.stack


def reasons(found):
    return {entry.name: entry.reason for entry in found.left_out}


def test_each_file_that_is_left_out_is_named():
    write()
    for path in 'images/9.png', 'masks/8.png', 'test/7.png', 'SegmentationObject/0.png':
        save(picture(0), path)
    (ROOT / 'images/6.heic').touch()
    left_out = reasons(samples(skip_unlabelled=True)[0])
    assert 'HEIC' in left_out.pop('images/6.heic')
    assert left_out == {
        'images/9.png': 'it has no mask',
        'masks/8.png': 'it is a mask with no image',
        'test/7.png': 'it is a test image with no label',
        'SegmentationObject/0.png': 'it is neither an image nor a class mask',
    }


def test_many_masks_with_no_image_are_an_error_unless_asked_for():
    write()
    for i in 0, 1:
        (ROOT / f'images/{i}.png').unlink()
    with pytest.raises(UserError, match=r'left out: 2, against 3 .*\n  masks/0.png, masks/1.png'):
        survey(ROOT, Hints())
    assert survey(ROOT, Hints(skip_unlabelled=True)).images == dict(train=2, val=1)


@pytest.mark.parametrize('line', ['{}/{}', 'images\\{}\\{}.png', '"{}/{}.png"'])
@pytest.mark.parametrize('other', ['val', 'test'])
def test_lists_tell_namesakes_apart(line, other):
    for folder, split, count in ('a', 'train', 5), ('b', other, 3):
        write(image=f'images/{folder}/{{}}.png', mask=f'masks/{folder}/{{}}.png')
        (ROOT / f'{split}.txt').write_text('\n'.join(line.format(folder, i) for i in range(count)))
    found = survey(ROOT, Hints())
    assert found.files == dict(
        train=[f'images/a/{i}.png' for i in range(5)], val=[f'images/b/{i}.png' for i in range(3)]
    )
    assert list(reasons(found)) == ['images/b/3.png', 'images/b/4.png']
    assert len(build(found, **found.arguments['val'])) == 3
    (ROOT / 'train.txt').write_text(line.format('a', 7))
    with pytest.raises(UserError, match='no such image'):
        survey(ROOT, Hints())


def test_a_config_with_no_record_keeps_the_files_and_the_draw_of_the_first_release():
    write()
    found = survey(ROOT, Hints())
    for i in range(5, 12):
        save(picture(i), f'images/{i}.gif')
        save(Image.fromarray(truth(i)), f'masks/{i}.png')
    (ROOT / 'train.txt').write_text('0\n1')
    (ROOT / 'test.txt').write_text('2\n3')
    ranked = sorted(range(5), key=lambda i: hashlib.sha256(f'0:images/{i}.png'.encode()).digest())
    for split, expected in ('val', ranked[:1]), ('train', sorted(ranked[1:])):
        dataset = build(found, split=split, mask_values=[0, 1, 2])
        paths = [Path(dataset.get_data_info(i)['img_path']) for i in range(len(dataset))]
        assert [int(path.stem) for path in paths] == expected
        assert 'images/5.gif' in reasons(dataset)


@pytest.mark.parametrize(
    'layout', ['case{case}/{kind}/0.png', '{kind}/site{site}/case{number}/0.png']
)
def test_thousands_of_namesakes_pair_by_their_folders(layout):
    def path(kind, case):
        return layout.format(kind=kind, case=case, site=case // 100, number=case % 100)

    images = [path('images', case) for case in range(6000) if case != 7]
    masks = [path('masks', case) for case in range(6000) if case != 3]
    pairs, unlabelled, orphans = pair_masks(ROOT, sorted(images + masks))
    assert len(pairs) == 5998
    assert all(mask == image.replace('images', 'masks') for image, mask in pairs)
    assert (unlabelled, orphans) == ([path('images', 3)], [path('masks', 7)])


@pytest.mark.parametrize(
    ('files', 'message'),
    [
        ('images/0.png labels/0.png masks/0.png', 'two masks, labels/0.png and masks/0.png'),
        ('a/0.png b/0.png masks/0.png', 'may be the mask of a/0.png or of b/0.png'),
    ],
)
def test_an_unclear_pair_is_named(files, message):
    with pytest.raises(UserError, match=message):
        pair_masks(ROOT, files.split())


def test_a_folder_that_wraps_the_data_says_nothing_of_its_files():
    write(image='Kvasir-SEG/images/{}.png', mask='Kvasir-SEG/masks/{}.png')
    (ROOT / 'Kvasir-SEG/Classes.txt').write_text('wall\npolyp\ntool')
    found = survey(ROOT, Hints())
    assert (found.task, found.classes, found.left_out) == ('seg', ['wall', 'polyp', 'tool'], [])
    assert found.images == dict(train=4, val=1)
