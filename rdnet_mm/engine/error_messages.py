"""Turn failures that a user can fix into error messages that say how."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmcv.transforms import LoadAnnotations, LoadImageFromFile

from rdnet_mm.data.images import MAX_PIXELS
from rdnet_mm.errors import UserError
from rdnet_mm.tasks.dataset_check import leaves
from rdnet_mm.tasks.transforms import LoadImage, with_our_reader


@contextmanager
def explained(training: bool) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        # A data worker's error comes back with the worker's traceback in its text.
        before, _, message = str(error).rpartition(f'{UserError.__module__}.UserError: ')
        raise (UserError(message.strip()) if before else error) from None
    except ValueError as error:
        if 'more than 1 value per channel' not in str(error):
            raise
        raise UserError(
            'This model cannot train on one image at a time: it applies BatchNorm to features '
            'pooled to 1×1, and one value has no variance. Accumulation does not help.\n'
            'Pass `--batch-size 2` or more with an even total batch, or use two devices with '
            'SyncBN. To save memory instead, add `--cfg-options model.backbone.with_cp=True`.'
        ) from error
    except (MemoryError, RuntimeError) as error:
        if death := re.search(
            r'DataLoader worker \(pid.*?\) ((?:is killed|exited)[^.]*)', str(error)
        ):
            raise UserError(
                f'A data worker {death[1].replace("is killed", "was killed")}. The usual cause is '
                'too little memory, or in a container too little shared memory (`--shm-size`).\n'
                'Use fewer workers, as in `--cfg-options train_dataloader.num_workers=2`.'
                + (' The run was saved, and `--resume` goes on.' if training else '')
            ) from error
        signs = 'out of memory', "can't allocate memory", 'not enough memory'
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in signs):
            raise
        fix = (
            'Pass a smaller `--batch-size`, or add `--cfg-options model.backbone.with_cp=True`. '
            'The total batch stays the same. `--resume` goes on from the last checkpoint.'
            if training
            else 'Lower `test_dataloader.batch_size` or the test size, or drop `--tta`.'
        )
        raise UserError(f'Out of memory: {str(error).partition(". ")[0]}.\n{fix}') from error


@contextmanager
def building(part: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"The config's {part} cannot be built: {error}") from error


def use_safe_loading(dataset: Any) -> None:
    """Make the data set read with our reader, and its other loading steps name their files."""
    for leaf in leaves(dataset):
        steps = getattr(getattr(leaf, 'pipeline', None), 'transforms', [])
        for i, step in enumerate(steps):
            steps[i] = step = with_our_reader(step)
            if (
                isinstance(step, LoadImageFromFile | LoadAnnotations)
                and type(step) is not LoadImage
            ):
                steps[i] = LoadNaming(step)


class LoadNaming:
    """Wraps a loading step so that its errors name the file, which mmcv's do not."""

    def __init__(self, step: Any) -> None:
        self.step = step

    def __call__(self, results: dict[str, Any]) -> Any:
        is_image = isinstance(self.step, LoadImageFromFile)
        path = (not is_image and results.get('seg_map_path')) or results.get('img_path')
        try:
            return self.step(results)
        except UserError:
            raise
        except Exception as error:  # each decoder fails in its own way
            reason = f'{type(error).__name__}: {error}'.strip()
            if 'CV_IO_MAX_IMAGE' in reason:
                reason = f'it is over the limit of {MAX_PIXELS:,} pixels'
            elif is_image and isinstance(error, AssertionError):
                reason = 'it is damaged, or is not an image'
            what = path if is_image or results.get('seg_map_path') else f'the labels of {path}'
            raise UserError(f'Cannot read {what}: {reason}.') from error
