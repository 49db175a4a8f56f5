"""Use a folder for each class as CLIP's data: captions to train on, and a zero-shot test."""

import csv
from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import cycle
from pathlib import Path

import open_clip
import pandas as pd
from open_clip_train.precision import get_autocast
from open_clip_train.zero_shot import run_zero_shot_classifier
from timm.data import ImageNetInfo
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets.folder import pil_loader

from rdnet_mm.errors import UserError, refusing
from rdnet_mm.weights.files import read_checkpoint
from rdnet_mm.weights.layouts import state_of

#: Each turns a class's name into a sentence, such as "a blurry photo of the dog."
TEMPLATES = open_clip.OPENAI_IMAGENET_TEMPLATES


def class_name(folder: str) -> str:
    """The words for a class. ImageNet's folders, such as `n01440764`, get OpenCLIP's names."""
    return _imagenet_names().get(folder, folder.replace('_', ' '))


@cache
def _imagenet_names() -> dict[str, str]:
    return dict(zip(ImageNetInfo().label_names(), open_clip.IMAGENET_CLASSNAMES, strict=True))


def write_captions(images: Mapping[Path, str], path: Path) -> None:
    """Write OpenCLIP's CSV format, with a caption made from each image's class."""
    with path.open('w', encoding='utf-8', newline='') as file:
        table = csv.writer(file, delimiter='\t')
        table.writerow(['filepath', 'title'])
        for (image, folder), template in zip(images.items(), cycle(TEMPLATES)):
            table.writerow([image, template(class_name(folder))])


def check_columns(settings: Namespace) -> None:
    """Refuse a CSV file of training data whose columns OpenCLIP would not find."""
    path = settings.train_data or ''
    if not path.endswith(('.csv', '.tsv')):
        return
    with refusing(f'Cannot read --train-data {path}'):
        columns = list(pd.read_csv(path, sep=settings.csv_separator, nrows=0))
    wanted = [settings.csv_img_key, settings.csv_caption_key]
    if not set(wanted) <= set(columns):
        raise UserError(
            f'{path} needs the columns {wanted}, but split at {settings.csv_separator!r} it has '
            f'{columns}. Set --csv-separator, --csv-img-key or --csv-caption-key to match it.'
        )


class LabelledImages(Dataset):
    """Yields (image, label), where label i is the class called `names[i]`."""

    def __init__(self, images: Mapping[Path, str], transform: nn.Module) -> None:
        labels = {folder: label for label, folder in enumerate(sorted(set(images.values())))}
        self.names = [class_name(folder) for folder in labels]
        self.samples = [(image, labels[folder]) for image, folder in images.items()]
        self.transform = transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.samples[index]
        with refusing(f'Cannot read {image}'):
            picture = pil_loader(image)  # as OpenCLIP reads the training images
        return self.transform(picture), label


def zero_shot_scores(
    settings: Namespace, checkpoints: list[Path], images: Mapping[Path, str]
) -> Iterator[dict[str, float]]:
    """Score each checkpoint of the run whose OpenCLIP flags are `settings`, in percent.

    The trainer's own test takes only ImageNet's classes. This calls its two steps with ours.
    """
    settings = Namespace(**vars(settings), rank=0)
    size = settings.force_image_size
    model, _, transform = open_clip.create_model_and_transforms(
        settings.model,
        settings.pretrained,  # its preprocessing comes with it
        precision=settings.precision,
        device=settings.device,
        force_quick_gelu=settings.force_quick_gelu,
        force_custom_text=settings.force_custom_text,
        force_context_length=settings.force_context_length,
        force_image_size=size[0] if size and len(size) == 1 else size,
        image_mean=settings.image_mean,
        image_std=settings.image_std,
        image_interpolation=settings.image_interpolation,
        image_resize_mode=settings.image_resize_mode,
        cache_dir=settings.cache_dir,
        **({'init_logit_bias': 0} if settings.siglip else {}),
    )
    model.eval()
    tokenizer = open_clip.get_tokenizer(
        settings.model, cache_dir=settings.cache_dir, context_length=settings.force_context_length
    )
    dataset = LabelledImages(images, transform)
    loader = DataLoader(dataset, settings.batch_size, num_workers=settings.workers)
    autocast = get_autocast(settings.precision, settings.device.partition(':')[0])
    for path in checkpoints:
        checkpoint = read_checkpoint(path)
        if not checkpoint['samples_seen']:  # OpenCLIP drops a partial batch without a word
            raise UserError('The training data does not fill one step. Lower --batch-size.')
        model.load_state_dict(state_of(checkpoint))
        with autocast():
            classifier = open_clip.build_zero_shot_classifier(
                model, tokenizer, dataset.names, TEMPLATES, device=settings.device
            )
        top1, top5 = run_zero_shot_classifier(model, classifier, loader, settings)
        progress = {key: checkpoint[key] for key in ('epoch', 'samples_seen')}
        yield {**progress, 'top1': 100 * top1, 'top5': 100 * top5}
