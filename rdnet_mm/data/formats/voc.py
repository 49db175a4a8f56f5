"""Pascal VOC: an XML file for each image."""

import re
from codecs import BOM_UTF8
from xml.etree import ElementTree

from rdnet_mm.data.formats.label_files import LabelFile, LabelFormat, Shape, Size
from rdnet_mm.errors import UserError


class Voc(LabelFormat):
    name, suffix = 'Pascal VOC', '.xml'
    signature = re.compile(rb'<annotation[\s>]')

    def read(self, file: str, size: Size) -> LabelFile:
        path = self.root / file
        try:
            tree = ElementTree.fromstring(path.read_bytes().removeprefix(BOM_UTF8).strip())
            if tree.tag != 'annotation':
                raise ValueError(f'it starts with <{tree.tag}>, not <annotation>')
            # Only the direct children: a person's <part> has a name and a box too.
            objects = enumerate(tree.findall('object'), start=1)
            shapes = [_shape(element, f'object {number}') for number, element in objects]
        except (OSError, ElementTree.ParseError, LookupError, ValueError) as error:
            raise UserError(f'Cannot read {path} as Pascal VOC: {error}.') from error
        return LabelFile(shapes, _stated_size(tree), _text(tree, 'filename'))


def _text(element: ElementTree.Element, tag: str) -> str:
    return (element.findtext(tag) or '').strip()


def _stated_size(tree: ElementTree.Element) -> Size | None:
    """Tools write 0, nothing or 'Unspecified' where they do not know the size."""
    try:
        height, width = (int(float(_text(tree, f'size/{side}'))) for side in ('height', 'width'))
    except (OverflowError, ValueError):
        return None
    return (height, width) if height > 0 and width > 0 else None


def _shape(element: ElementTree.Element, place: str) -> Shape:
    if not (name := _text(element, 'name')):
        raise ValueError(f'{place} has no <name>')
    if (box := element.find('bndbox')) is None:
        return Shape(name, place, fault='it has no <bndbox>')
    left, top, right, bottom = (
        float(_text(box, tag) or 'nan') for tag in ('xmin', 'ymin', 'xmax', 'ymax')
    )
    # Pixels count from 1, and both corners are inside the box. Some tools write 0 at the edge.
    # Corners that coincide or cross stay as they are, so that the box is seen to have no area.
    if right >= left and bottom >= top and (right, bottom) != (left, top):
        left, top = max(left - 1, min(left, 0)), max(top - 1, min(top, 0))
    is_difficult = _text(element, 'difficult').lower() in ('1', 'true')
    return Shape(name, place, [left, top, right - left, bottom - top], iscrowd=is_difficult)
