"""Recognise the layout of a folder of labelled images, and collect what `new` needs from it."""

from pathlib import Path

from rdnet_mm.data.formats.mask_pairs import pair_masks
from rdnet_mm.data.formats.masks import summarise
from rdnet_mm.data.survey.classes import survey_classes
from rdnet_mm.data.survey.masks import survey_masks
from rdnet_mm.data.survey.objects import coco_files, survey_objects
from rdnet_mm.data.survey.summary import Hints, Survey
from rdnet_mm.errors import UserError, repeats, some


def survey(root: Path, hints: Hints) -> Survey:
    if not root.is_dir():
        raise UserError(f'{root} is not a folder.')
    task = hints.task or _recognise(root)
    if hints.ignored is not None and task != 'seg':
        raise UserError(f'--ignore-label is for masks, and {root} is read as --task {task}.')
    found = {'seg': survey_masks, 'det': survey_objects, 'cls': survey_classes}[task](root, hints)
    if repeated := repeats(found.classes):
        raise UserError(f'The classes list {some(repeated)} twice.')
    if not all(found.images.values()):
        raise UserError(f'{root} has too few labelled images to both train and validate.')
    return found


def _recognise(root: Path) -> str:
    pairs, unlabelled, orphans = pair_masks(root)
    # Class folders may be called `mask` and `person`, but their files are JPEGs or do not pair up.
    lossless = [pair for pair in pairs if not pair.mask.lower().endswith(('.jpg', '.jpeg'))]
    masks, coco = len(lossless) * 4 > len(unlabelled), coco_files(root)
    if masks and coco:
        raise UserError(f'{root} holds masks and {coco[0]}. Pass `--task seg` or `--task det`.')
    if masks or coco:
        return 'seg' if masks else 'det'
    if len(pairs) > len(unlabelled):
        raise UserError(
            f'{root}/{pairs[0].mask} looks like a mask, but JPEG blurs labels. Save masks as PNG, '
            'or pass `--task cls` if the folders are classes.'
        )
    lone = next((mask for mask in orphans if mask.lower().endswith('.png')), None)
    if unlabelled and lone and len(summarise([root / lone])[0].entries) <= 64:
        raise UserError(
            f'{root}/{lone} looks like a mask, but no image has its name, and {unlabelled[0]} '
            'has no mask. Give each pair one name, or pass `--task cls` if the folders are classes.'
        )
    return 'cls'
