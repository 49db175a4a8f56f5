"""A whole task on a toolbox that the package has never heard of: name an image's main colour."""

import torch
from mmcv.transforms import BaseTransform
from mmengine.dataset import BaseDataset
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS, TRANSFORMS
from mmengine.structures import BaseDataElement
from torch import nn

from rdnet_mm.drawing.pictures import Labels
from rdnet_mm.tasks.base import Task
from rdnet_mm.tasks.cls.recipe import RECIPE
from rdnet_mm.tasks.export import Exporter, Logits

COLOURS = ('red', 'lime', 'blue')


@DATASETS.register_module()
class Swatches(BaseDataset):
    METAINFO = dict(classes=COLOURS)  # noqa: RUF012


@TRANSFORMS.register_module()
class PackColour(BaseTransform):
    def transform(self, results):
        image = torch.from_numpy(results['img']).permute(2, 0, 1)
        return dict(inputs=image, data_samples=BaseDataElement(colour=results.get('gt_label')))


@MODELS.register_module()
class ColourModel(BaseModel):
    def __init__(self, num_classes):
        super().__init__(dict(type='ImgDataPreprocessor', mean=[128] * 3, std=[128] * 3))
        self.backbone = nn.Conv2d(3, num_classes, 1)
        self.vote = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, inputs, data_samples, mode):
        logits = self.vote(self.backbone(inputs))
        if mode == 'loss':
            colours = torch.tensor([sample.colour for sample in data_samples], device=logits.device)
            return dict(loss=nn.functional.cross_entropy(logits, colours))
        return logits if mode == 'tensor' else [BaseDataElement(guess=x.argmax()) for x in logits]


TASK = Task(
    name='toy',
    toolbox='toybox',
    title='Naming colours',
    unit='Swatches',
    recipe=RECIPE,
    paper_shape=lambda cfg: (20, 30),
    input_shape=lambda cfg: (8, 8),
    random_sample=lambda shape, classes: BaseDataElement(colour=0),
    truth=lambda sample: Labels(classes=[sample.colour]),
    prediction=lambda sample, *_: Labels(classes=sample.guess[None].cpu().numpy()),
    tta_model=lambda cfg: {},
    visualizer='Visualizer',
    json_entries=lambda labels, ids, names: [dict(colour=names[labels.classes[0]])],
    exporter=Exporter(lambda model: Logits(model, model.vote)),
)
