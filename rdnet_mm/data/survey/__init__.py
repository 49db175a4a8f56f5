"""Recognise the layout of a folder of labelled images, and collect what `new` needs from it."""

import re
from collections.abc import Sequence
from pathlib import Path

from rdnet_mm.data.files import ANY_SUFFIX, list_files, unreadable_images, with_suffix
from rdnet_mm.data.formats.class_tables import class_tables
from rdnet_mm.data.formats.mask_pairs import Pair, pair_masks
from rdnet_mm.data.formats.masks import summarise
from rdnet_mm.data.survey.classes import survey_classes
from rdnet_mm.data.survey.masks import survey_masks
from rdnet_mm.data.survey.objects import detection_layout, survey_objects
from rdnet_mm.data.survey.summary import Hints, Survey
from rdnet_mm.data.survey.unread_labels import unread_labels
from rdnet_mm.errors import UserError, repeats, some

_SURVEYS = {'seg': survey_masks, 'det': survey_objects, 'cls': survey_classes}
_IMAGE_FOLDER = re.compile(r'((jpeg|png)_?)?(images?|imgs?)', re.IGNORECASE)
_WHAT_IS_READ = (
    'It reads masks that are images; COCO, YOLO, Pascal VOC and LabelMe files; a CSV file of '
    'images and classes; and a folder for each class. Convert the labels to one of these, or pass '
    '`--task cls` if the folders are classes.'
)


def survey(root: Path, hints: Hints) -> Survey:
    if not root.is_dir():
        raise UserError(f'{root} is not a folder.')
    files = list_files(root, ANY_SUFFIX)
    if not with_suffix(files) and (unreadable := unreadable_images(files)):
        _, name, reason = unreadable[0]
        raise UserError(f'{root} has no image that can be read. It has {name}, but {reason}.')
    task, notes = (hints.task, []) if hints.task else _recognise(root, files, hints)
    if hints.ignored is not None and task != 'seg':
        raise UserError(f'--ignore-label is for masks, and {root} is read as --task {task}.')
    found = _SURVEYS[task](root, hints, files)
    found.notes += notes
    if found.layout == 'class folders' and not hints.task:
        _refuse_image_folder(root, found.classes)
    if repeated := repeats(found.classes):
        raise UserError(f'The classes list {some(repeated)} twice.')
    if not all(found.images.values()):
        raise UserError(f'{root} has too few labelled images to both train and validate.')
    return found


def _recognise(root: Path, files: Sequence[str], hints: Hints) -> tuple[str, list[str]]:
    """The task that the labels are for, and notes on any other labels."""
    pairs, unlabelled, orphans = pair_masks(root, files)
    # Class folders may be called `mask` and `person`, but their files are JPEGs or do not pair up.
    lossless = [pair for pair in pairs if not pair.mask.lower().endswith(('.jpg', '.jpeg'))]
    has_masks, objects = len(lossless) * 4 > len(unlabelled), detection_layout(root, files)
    if has_masks and objects:
        raise UserError(
            f'{root} holds both masks, such as {lossless[0].mask}, and {objects} labels. '
            'Pass `--task seg` or `--task det`.'
        )
    if has_masks:
        return 'seg', []
    if objects:
        note = f'{len(lossless):,} image(s) have a mask too. `--task seg` trains on those.'
        return 'det', [note] if lossless else []
    if doubt := _fault_of_masks(root, pairs, unlabelled, orphans):
        doubt += ', or pass `--task cls` if the folders are classes.'
    elif seen := unread_labels(root, files):
        doubt = f'{root} has labels that `new` cannot read: {seen}. {_WHAT_IS_READ}'
    if doubt and not class_tables(root, files, hints.classes):
        raise UserError(doubt)
    return 'cls', []


def _fault_of_masks(
    root: Path, pairs: Sequence[Pair], unlabelled: Sequence[str], orphans: Sequence[str]
) -> str | None:
    """What is wrong with files that seem to be meant as masks, if there are any."""
    if len(pairs) > len(unlabelled):
        return f'{root}/{pairs[0].mask} looks like a mask, but JPEG blurs labels. Save masks as PNG'
    lone = next((mask for mask in orphans if mask.lower().endswith('.png')), None)
    if unlabelled and lone and len(summarise([root / lone])[0].entries) <= 64:
        return (
            f'{root}/{lone} looks like a mask, but no image has its name, and {unlabelled[0]} '
            'has no mask. Give each pair one name'
        )
    return None


def _refuse_image_folder(root: Path, classes: Sequence[str]) -> None:
    """Beside a folder called `images`, the others hold labels of some kind."""
    if images := next(filter(_IMAGE_FOLDER.fullmatch, classes), None):
        others = some([f'{name}/' for name in classes if name != images])
        raise UserError(
            f'In {root}, {images}/ does not look like a class. If its masks are in {others}, call '
            'that folder masks/ and pass `--task seg`. If they are all classes, pass `--task cls`.'
        )
