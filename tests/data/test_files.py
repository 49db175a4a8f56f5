"""Each of a user's files is listed once."""

import os
from pathlib import Path

from rdnet_mm.data.files import ANY_SUFFIX, list_files, text_key, unreadable_images


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(name))
    return list(names)


def test_loops_and_second_links_add_nothing(tmp_path):
    touch(tmp_path, 'data/cat/1.jpg', 'disk/dog/1.jpg', 'disk/other/1.jpg', 'beside/1.jpg')
    links = {
        'data/a_link': 'cat',
        'data/cat/here': '.',
        'data/cat/up': '..',
        'data/cat/above': '../..',
        'data/itself': 'itself',
        'data/dog': '../disk/dog',
        'data/hound': '../disk/dog',
        'disk/dog/up': '..',
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    assert list_files(tmp_path / 'data') == ['cat/1.jpg', 'dog/1.jpg']


def test_a_cache_of_links_keeps_two_names_for_one_blob(tmp_path, monkeypatch):
    touch(tmp_path, '.blobs/0f')
    for name in 'a.png', 'b.png':
        (tmp_path / name).symlink_to('.blobs/0f')
    monkeypatch.chdir(tmp_path)
    assert list_files(tmp_path) == list_files(Path()) == ['a.png', 'b.png']


def test_a_latin_1_name_opens_and_prints(tmp_path):
    touch(tmp_path, os.fsdecode(b'caf\xe9.png'))
    [name] = list_files(tmp_path)
    assert (tmp_path / name).read_bytes() == b'caf\xe9.png'
    assert text_key(name).encode() == rb'caf\xe9.png'


def test_every_image_is_listed_or_named(tmp_path):
    read = touch(tmp_path, 'a.JFIF', 'b.gif', 'c.avif', 'd.jp2')
    unread = touch(tmp_path, 'e.HEIC', 'f.dcm', 'g.nii.gz', 'h.npy')
    touch(tmp_path, 'README.md', '._a.jpg', '__MACOSX/a.jpg')
    assert list_files(tmp_path) == read
    left_out = unreadable_images(list_files(tmp_path, ANY_SUFFIX))
    assert [item.name for item in left_out] == unread
    assert [item.reason.split()[0] for item in left_out] == ['HEIC', 'DICOM', 'NIfTI', 'NumPy']
