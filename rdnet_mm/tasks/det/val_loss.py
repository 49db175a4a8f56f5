"""A detector's training loss on the validation or the test images."""

from collections.abc import Sequence
from copy import deepcopy
from types import MethodType
from typing import Any

import torch
from mmcv.transforms import LoadAnnotations
from mmdet.models.detectors import BaseDetector
from mmdet.registry import HOOKS
from mmdet.structures.bbox import scale_boxes
from mmengine.dist import broadcast_object_list, collect_results
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from rdnet_mm.compat.one_rank import as_only_rank
from rdnet_mm.data.randomness import generators_restored, reseed
from rdnet_mm.errors import UserError, refusing
from rdnet_mm.models.wrapped import unwrapped
from rdnet_mm.tasks.dataset_check import leaves
from rdnet_mm.tasks.det.mask_loss import OutlinedLoss, skip_unlabelled_masks

#: The steps that move no object, or only as the `scale_factor` that they record says.
_RESIZES = {'Resize', 'FixScaleResize', 'FixShapeResize', 'ResizeShortestEdge'}
_MOVES_NOTHING = {'Pad', 'PackDetInputs'}


@HOOKS.register_module()
class DetLossHook(Hook):
    """Adds `loss` to a detector's scores: the mean over the images of each one's training loss.

    An image's loss does not depend on the ranks, on the generators' state or, except through
    padding, on its batch. Where no right loss can be had, the scores have none, and the log says
    why.
    """

    priority = 'HIGHEST'  # before the hooks that log the scores or act on them
    #: The scores that it adds, which `save_best` may name.
    added_scores = ('loss',)

    def __init__(self) -> None:
        self.reported: set[str] = set()

    def _before_epoch(self, runner: Runner, mode: str = 'train') -> None:
        if mode == 'train':
            return
        #: For each image: its loss and its number of objects, or the reason why it has no loss.
        self.results: list[tuple[float, int] | str] = []
        self.dataset = getattr(runner, f'{mode}_dataloader').dataset
        model, self.problem = unwrapped(runner.model), None
        try:
            _check_model(model, runner.cfg.model)
            self.rescale = _truth_is_unresized(self.dataset)
        except UserError as error:
            self.problem = str(error)
        else:
            model.predict = MethodType(self._predict, model)

    def _predict(self, model: Any, inputs: Tensor, samples: Sequence[Any], **options: Any) -> Any:
        """The model's own predictions. The loss then reuses the features that they came from."""
        features: list[Tensor] = []

        def extract_feat(*args: Any, **kwargs: Any) -> Any:
            features[:] = levels = type(model).extract_feat(model, *args, **kwargs)
            return levels

        model.extract_feat = extract_feat
        try:
            predictions = type(model).predict(model, inputs, samples, **options)
        finally:
            del model.extract_feat
        for i, sample in enumerate(samples):
            try:
                with refusing("the model's loss does not run on these samples"):
                    own = tuple(level[i : i + 1] for level in features)
                    self.results.append(self._score(model, inputs[i : i + 1], own, sample))
            except UserError as error:
                self.results.append(str(error))
        return predictions

    def _score(self, model: Any, image: Tensor, features: Any, sample: Any) -> tuple[float, int]:
        heads = _training_copy(model, self.dataset)
        heads.extract_feat = lambda _: features
        truth = _at_input_scale(sample, self.rescale)
        if getattr(model.data_preprocessor, 'pad_mask', False):
            model.data_preprocessor.pad_gt_masks([truth])
        with generators_restored(image.is_cuda), as_only_rank():
            reseed(0)  # the heads sample anchors and proposals at random
            if image.is_cuda:
                torch.cuda.manual_seed(0)
            loss, _ = heads.parse_losses(heads.loss(image, [truth]))
        return float(loss), len(truth.gt_instances)

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        vars(unwrapped(runner.model)).pop('predict', None)
        loss: list[float | str | None] = [self.problem]
        if not self.problem:
            # This drops the images that pad the last ranks. Only the first rank gets the rest.
            results = collect_results(self.results, len(self.dataset))
            loss = [None if results is None else _mean(results)]
            broadcast_object_list(loss)
        if not metrics:  # as when nothing is detected; other hooks then skip this validation
            return
        if isinstance(loss[0], float):
            metrics['loss'] = loss[0]
        elif (reason := str(loss[0])) not in self.reported:
            self.reported.add(reason)
            runner.logger.info(f'There is no loss among the scores, because {reason}.')

    after_test_epoch = after_val_epoch


def _mean(results: list[Any]) -> float | str:
    """The mean loss, or the reason why there is none."""
    if problem := next((result for result in results if isinstance(result, str)), None):
        return problem
    if not any(objects for _, objects in results):
        return 'the images have no labels'
    return round(sum(loss for loss, _ in results) / len(results), 5)


def _check_model(model: Any, settings: Any) -> None:
    if not isinstance(model, BaseDetector):
        raise UserError(f'{type(model).__name__} has no training loss')
    if (settings.get('test_cfg') or {}).get('tiles'):
        raise UserError('the detector sees each image in tiles')
    if getattr(model, 'test_branch_idx', -1) != -1:  # TridentNet
        raise UserError('the model computes other features in training')


def _truth_is_unresized(dataset: Any) -> bool:
    """Whether the labels are loaded after the resizing, as usual, and so keep the file's scale."""
    answers = set()
    for leaf in leaves(dataset):
        steps = list(map(_kind, getattr(getattr(leaf, 'pipeline', None), 'transforms', ())))
        if 'LoadAnnotations' not in steps:
            raise UserError('the pipeline has no `LoadAnnotations`')
        moving = [s for s in steps if not s.startswith('Load') and s not in _MOVES_NOTHING]
        missed = [s for s in steps[: steps.index('LoadAnnotations')] if s in moving]
        if missed and not (len(moving) == 1 and missed[0] in _RESIZES):
            raise UserError(f'the labels are loaded after {missed[0]}, and may not fit the image')
        answers.add(bool(missed))
    if len(answers) > 1:
        raise UserError('its data sets load their labels at different scales')
    return answers.pop()


def _kind(step: Any) -> str:
    step = getattr(step, 'step', step)  # the runner wraps the steps that read files
    return 'LoadAnnotations' if isinstance(step, LoadAnnotations) else type(step).__name__


def _at_input_scale(sample: Any, rescale: bool) -> Any:
    """A new sample with the objects of `sample`, placed as they are in the network's input."""
    truth = sample.new()
    for name in {'gt_instances', 'ignored_instances'} & set(sample.keys()):
        objects = sample.get(name).clone()
        if rescale:
            (height, width), (x, y) = sample.ori_shape[:2], sample.scale_factor[:2]
            objects.bboxes = scale_boxes(deepcopy(objects.bboxes), (x, y))
            if 'masks' in objects:
                objects.masks = objects.masks.resize((round(height * y), round(width * x)))
        truth.set_field(objects, name)
    return truth


def _training_copy(model: Any, dataset: Any) -> Any:
    """A model with the same weights, whose heads take their training branches.

    It is a copy because some losses count what they see, as Seesaw and Dynamic R-CNN do. Its
    layers stay in eval mode, so BatchNorm uses its running statistics and nothing is dropped.
    """
    trunk = (getattr(model, name, None) for name in ('backbone', 'neck', 'data_preprocessor'))
    shared = [part for part in trunk if part is not None]
    memo = {id(part): part for part in (*shared, *model.parameters(), model.predict)}
    heads = deepcopy(model, memo)
    for part in heads.children():
        for module in () if part in shared else part.modules():
            is_layer = type(module).__module__.startswith('torch.') or not list(module.children())
            module.training = not is_layer
    heads.training = True
    if not any(isinstance(module, OutlinedLoss) for module in heads.modules()):
        skip_unlabelled_masks(heads, dataset)
    return heads
