"""The one form that every detection format is read into, and what is done with it."""

from collections import Counter
from collections.abc import Collection, Sequence
from copy import copy
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from rdnet_mm.data.boxes import TOO_THIN, fault_of, wrong_form
from rdnet_mm.data.files import LeftOut, text_key
from rdnet_mm.errors import UserError, repeats, some

#: To leave out more than this share of the objects is an error.
MOST_DROPPED = 0.1

Record = dict[str, Any]


class Objects:
    """Images and the objects in them, as the three lists of a COCO file.

    Args:
        path: The file or the folder that they were read from.
        images: One that has a label file of its own names it in `label_file`.
        annotations: Each has been through `complete_shape`, and its `place` finds it in its file.

    Attributes:
        lists_classes: The labels come with a list of classes. Otherwise any name may turn up.
        normalised: The labels give boxes as shares of the image's size.
        problems: The messages for what must be corrected before training.
    """

    lists_classes, normalised = True, False

    def __init__(
        self, path: Path, images: list[Record], categories: list[Record], annotations: list[Record]
    ) -> None:
        self.path, self.images = path, images
        self.categories, self.annotations = categories, annotations
        self.instances = Counter(annotation['category_id'] for annotation in annotations)
        self.left_out: list[LeftOut] = []
        self.problems: list[str] = []

    @property
    def maskless(self) -> int:
        return sum(annotation['maskless'] for annotation in self.annotations)

    def used_names(self) -> list[str]:
        return [c['name'] for c in self.categories if self.instances[c['id']]]

    def part(self, ids: Collection[Any]) -> 'Objects':
        """The images with these ids, and their objects."""
        part, chosen = copy(self), set(ids)
        part.images = [image for image in self.images if image['id'] in chosen]
        part.annotations = [a for a in self.annotations if a['image_id'] in chosen]
        part.left_out, part.problems = [], []
        return part

    def skip_unlabelled(self) -> None:
        labelled = {annotation['image_id'] for annotation in self.annotations}
        self.left_out += [
            LeftOut('file', image['file_name'], f'it has no annotation in {self.path.name}')
            for image in self.images
            if image['id'] not in labelled
        ]
        self.images = [image for image in self.images if image['id'] in labelled]

    def select(self, classes: Sequence[str], training: bool) -> list[int]:
        """Keep the annotations of `classes`, and return the category id of each, by name."""
        wanted = [class_name(name) for name in classes]
        if repeated := repeats(wanted):
            raise UserError(f'The classes list {some(repeated)} twice.')
        ids: dict[str, int] = {}
        for category in sorted(self.categories, key=lambda c: not self.instances[c['id']]):
            ids.setdefault(category['name'], category['id'])
        absent = [name for name in wanted if name not in ids]
        self._refuse_misspelt(wanted, absent, training)
        if self.lists_classes:
            ids |= {name: max(ids.values(), default=0) + i for i, name in enumerate(absent, 1)}
        else:
            ids = {name: number for number, name in enumerate(wanted, start=1)}

        names, chosen = {c['id']: c['name'] for c in self.categories}, set(wanted)
        images, kept = {image['id']: image for image in self.images}, []
        for annotation in self.annotations:
            if (name := names[annotation['category_id']]) not in chosen:
                reason = f'{name!r} is not one of the classes'
                self.leave_out(annotation, images[annotation['image_id']], reason)
            elif annotation['category_id'] == ids[name]:
                kept.append(annotation)
            else:  # a copy, since other parts of the same file share the annotation
                kept.append({**annotation, 'category_id': ids[name]})
        self.annotations = kept
        self.categories = [{'id': ids[name], 'name': name} for name in wanted]
        return [ids[name] for name in wanted]

    def _refuse_misspelt(self, wanted: list[str], absent: list[str], training: bool) -> None:
        unclaimed = [name for name in self.used_names() if name not in wanted]
        if self.lists_classes:
            is_wrong = training or bool(unclaimed)
        else:  # a class may simply have no object in these images
            is_wrong = bool(set(map(str.lower, absent)) & set(map(str.lower, unclaimed)))
            is_wrong |= training and absent == wanted and bool(unclaimed)
        if absent and is_wrong:
            known = unclaimed or [category['name'] for category in self.categories]
            raise no_such_class(self.path, absent, known)

    def drop_unusable(self, scoring: bool = False) -> None:
        """Leave out the objects that `fault_of` names, and note a problem if they are many.

        Args:
            scoring: Keep the boxes that are only too thin to train on, as COCO's protocol does.
        """
        images, total = {image['id']: image for image in self.images}, len(self.annotations)
        kept, boxes, before = [], [], len(self.left_out)
        for annotation in self.annotations:
            image = images[annotation['image_id']]
            boxes.append((*annotation['bbox'], image['width'], image['height']))
            if (fault := fault_of(annotation, image)) and not (scoring and fault == TOO_THIN):
                self.leave_out(annotation, image, fault)
            else:
                kept.append(annotation)
        self.annotations, dropped = kept, self.left_out[before:]
        if looks := wrong_form(boxes, self.normalised):
            self.problems.append(f'The boxes in {self.path} {looks}')
        elif len(dropped) > max(MOST_DROPPED * total, 2) or 2 * len(dropped) > total:
            reasons = Counter(item.reason for item in dropped).most_common()
            self.problems.append(
                f'{len(dropped):,} of {total:,} objects in {self.path} would be left out: '
                + ''.join(f'{count:,} because {reason}; ' for reason, count in reasons)
                + f'the first is {dropped[0].name}. Correct them, or remove them.'
            )

    def leave_out(self, annotation: Record, image: Record, reason: str) -> None:
        file = image.get('label_file') or f'{image["file_name"]} in {self.path.name}'
        self.left_out.append(LeftOut('object', f'{annotation["place"]} of {file}', reason))


def class_name(written: object) -> str:
    return text_key(str(written)).strip()


def no_such_class(path: Path, absent: Sequence[str], known: Sequence[str]) -> UserError:
    guess = get_close_matches(absent[0], known, 1)
    return UserError(
        f'{path} has no category {some([repr(name) for name in absent])}. '
        + (f'Is {absent[0]!r} its {guess[0]!r}? ' if guess else f'It has {some(known, 8)}. ')
        + 'Correct the labels, or the classes (`--classes`, or `metainfo` in a config).'
    )
