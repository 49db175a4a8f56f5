"""Notice labels in a format that we do not read, whose images' folders would pass for classes."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rdnet_mm.data.files import base_name, folder_of, read_head, with_suffix

#: Of files that may hold one image's labels. Photo editors' and GIS sidecars are not among them.
_LABEL_SUFFIXES = (
    *('.txt', '.xml', '.json', '.geojson', '.csv', '.yaml', '.yml', '.pts', '.roi', '.shp'),
    *('.mat', '.npy', '.npz', '.h5', '.pkl', '.nii', '.nii.gz', '.nrrd', '.mha'),
)
_LABEL_WORDS = r'label|mask|ann(?:ot[a-z]*)?|gt|ground.?truth|seg(?:mentation)?|b?box(?:es)?'
_LABEL_FOLDER = re.compile(rf'(?<![a-z])(?:{_LABEL_WORDS})s?(?:txt|tr)?(?![a-z])', re.IGNORECASE)
_LABEL_AFFIX = re.compile(rf'^(?:{_LABEL_WORDS})s?[ _-]|[ _-](?:{_LABEL_WORDS})s?$')
_BY_SUFFIX = {
    'TFRecords': re.compile(r'\.(tfrecords?|tfrec|record)(-\d+-of-\d+)?$'),
    'shapes on a map': re.compile(r'\.(geojson|shp|gpkg)$'),
}
# What the start of a file with many images' labels looks like.
_ROW_OF_BOXES = rb'\A[^\n]*\.(?:jpe?g|png|bmp|tiff?)["\']?(?:[\s,;]+-?[\d.]+){4}'
_BY_CONTENT = [
    (('.xml',), 'CVAT XML', rb'<annotations[\s>]'),
    (('.xml',), 'boxes or outlines', rb'<(box|bndbox|polygon|vertex|coordinate)[\s>]'),
    (('.json', '.csv'), 'VIA regions', rb'shape_attributes'),
    (('.json',), 'Label Studio regions', rb'"(rectangle|polygon|brush|keypoint)labels"'),
    (
        ('.json', '.jsonl', '.ndjson', '.odgt', '.manifest'),
        'boxes or outlines',
        rb'"(b?box(es|2d)?|bounding.?box(es)?|gtboxes|poly(gon|2d)?|points|coordinates|x_?min)"\s*:',
    ),
    (
        ('.csv', '.tsv'),
        'a table of boxes or outlines',
        rb'\A[^\n]*(\b(x_?(min|1|center)|b?box(es|_x)?|encodedpixels|rle|\w*wkt\w*|\w+_rle)\b|'
        rb'\bx\W+y\W+w(idth)?\b)',
    ),
    (('.csv', '.tsv', '.txt'), 'a table of boxes', _ROW_OF_BOXES),
]
#: Fewer label files than this share of the images, or only one, are taken for strays.
_STRAY_SHARE = 0.1
_MOST_OPENED = 64


def unread_labels(root: Path, files: Sequence[str]) -> str | None:
    """A description of the label files among `files`, or None if there seem to be none."""
    images = with_suffix(files)
    others = sorted(set(files) - set(images), key=lambda file: (file.count('/'), file))
    for kind, suffix in _BY_SUFFIX.items():
        if found := next((file for file in others if suffix.search(file.lower())), None):
            return f'{found} ({kind})'
    if found := _file_for_each_image(images, others):
        return found
    for suffixes, kind, pattern in _BY_CONTENT:
        for file in with_suffix(others, suffixes)[:_MOST_OPENED]:
            if re.search(pattern, read_head(root / file).lower()):
                return f'{file} ({kind})'
    return None


def _file_for_each_image(images: Sequence[str], others: Sequence[str]) -> str | None:
    candidates = [f for f in with_suffix(others, _LABEL_SUFFIXES) if not f.endswith('.aux.xml')]
    stems = set(map(_stem, images)) if candidates else set()
    labels = [
        file
        for file in candidates
        if not stems.isdisjoint((_stem(file), _LABEL_AFFIX.sub('', _stem(file))))
        or _LABEL_FOLDER.search(folder_of(file))
    ]
    for suffix, count in Counter(map(_suffix, labels)).most_common(1):
        if count > 1 and count >= _STRAY_SHARE * len(images):
            example = next(file for file in labels if _suffix(file) == suffix)
            return f'{count:,} {suffix} files such as {example}'
    return None


def _stem(file: str) -> str:
    """The name without its suffixes. Supervisely's labels for `a.jpg` are in `a.jpg.json`."""
    name = base_name(file).lower().removesuffix(_suffix(file))
    return name.removesuffix(_suffix(name)) if with_suffix([name]) else name


def _suffix(file: str) -> str:
    name = file.lower()
    return '.nii.gz' if name.endswith('.nii.gz') else name[name.rfind('.') :]
