"""Write rectangles, given as (class, x, y, w, h), in each format with a label file per image."""

import json

SUFFIXES = {'YOLO': '.txt', 'Pascal VOC': '.xml', 'LabelMe': '.json'}


def corners(x, y, w, h):
    return [[x, y], [x + w, y], [x + w, y + h], [x, y + h]]


def yolo(objects, names, size, outlines=False):
    rows = []
    for label, x, y, w, h in objects:
        points = corners(x, y, w, h) if outlines else [(x + w / 2, y + h / 2), (w, h)]
        rows.append(f'{label} ' + ' '.join(f'{a / size[1]:g} {b / size[0]:g}' for a, b in points))
    return '\n'.join(rows)


def voc_object(name, x, y, w, h, more=''):
    box = f'<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>'
    return f'<object>\n{more}<name>{name}</name><bndbox>{box}</bndbox></object>\n'


def voc(objects, names, size, outlines=False, more=''):
    inside = ''.join(voc_object(names[label], *box) for label, *box in objects)
    stated = f'<size><width>{size[1]}</width><height>{size[0]}</height></size>'
    return f'<?xml version="1.0"?>\n<annotation>\n{stated}{inside}{more}</annotation>\n'


def labelme(objects, names, size, outlines=False, more=(), **fields):
    kind, step = ('polygon', 1) if outlines else ('rectangle', 2)
    shapes = [
        dict(label=names[label], shape_type=kind, points=corners(*box)[::step], group_id=None)
        for label, *box in objects
    ]
    stated = dict(imageHeight=size[0], imageWidth=size[1])
    return json.dumps(dict(shapes=[*shapes, *more], **stated, **fields), indent=1)


WRITERS = {'YOLO': yolo, 'Pascal VOC': voc, 'LabelMe': labelme}


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def convert(root, layout, outlines=False):
    """Replace each SPLIT.json in `root` with label files in `labels/SPLIT/`."""
    for file in list(root.glob('*.json')):
        coco = json.loads(file.read_text())
        names = [category['name'] for category in coco['categories']]
        for image in coco['images']:
            own = [a for a in coco['annotations'] if a['image_id'] == image['id']]
            objects = [(a['category_id'] - 1, *a['bbox']) for a in own]
            text = WRITERS[layout](objects, names, (image['height'], image['width']), outlines)
            path = root / 'labels' / file.stem / image['file_name']
            put(path.with_suffix(SUFFIXES[layout]), text)
        if layout == 'YOLO':
            put(root / 'classes.txt', '\n'.join(names))
        file.unlink()
