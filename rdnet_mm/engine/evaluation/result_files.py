"""Hooks that save the masks and pictures of `test`, and the list of all paths that it writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from PIL import Image

from rdnet_mm.cfg.walk import nodes, type_name
from rdnet_mm.data.bands import displayable
from rdnet_mm.data.files import printable
from rdnet_mm.data.inputs import result_names
from rdnet_mm.data.labels import Labels
from rdnet_mm.data.run_lengths import are_large
from rdnet_mm.drawing.pictures import overlay
from rdnet_mm.engine.evaluation.readers import reader_of
from rdnet_mm.tasks import find_task, task_of
from rdnet_mm.tasks.dataset_check import leaves


class _FileForEachImage(Hook):
    """Gives each image its own result file. The toolboxes write a/1.jpg and b/1.jpg to one."""

    def __init__(self, out_dir: str) -> None:
        self.out_dir = Path(out_dir)

    def before_test(self, runner: Runner) -> None:
        dataset = runner.test_dataloader.dataset
        infos = map(dataset.get_data_info, range(len(dataset)))
        paths = list({Path(info['img_path']).absolute() for info in infos if 'img_path' in info})
        self.names = {path: path.stem for path in paths}
        if len({name.lower() for name in self.names.values()}) < len(paths):
            self.names = result_names(paths)

    def file_for(self, sample: Any) -> Path:
        has_file = sample.get('img_path') is not None
        name = self.names[Path(sample.img_path).absolute()] if has_file else sample.sample_idx
        file = self.out_dir / f'{name}.png'
        file.parent.mkdir(parents=True, exist_ok=True)
        return file


@HOOKS.register_module()
class SaveMasksHook(_FileForEachImage):
    """Saves each predicted mask, with the numbers that mmseg's `IoUMetric` would write."""

    def after_test_iter(self, runner: Runner, outputs: Sequence[Any], **_: Any) -> None:
        for sample in outputs:
            labels: Any = task_of(runner.cfg).prediction(sample, 0, 1).pixels
            labels = labels + bool(sample.get('reduce_zero_label'))
            pixels = labels.astype(np.uint8 if labels.max() < 256 else np.uint16)
            Image.fromarray(pixels).save(self.file_for(sample))


@HOOKS.register_module()
class SavePicturesHook(_FileForEachImage):
    """Saves what the config's visualizer draws of every `interval`th image.

    Args:
        out_dir: None saves nothing, which leaves the visualizer's option `show`.
        options: For the visualizer's drawing method.
    """

    def __init__(self, out_dir: str | None, interval: int = 1, **options: Any) -> None:
        super().__init__(out_dir or '')
        self.saves, self.interval, self.options, self.seen = bool(out_dir), interval, options, 0

    def after_test_iter(self, runner: Runner, outputs: Sequence[Any], **_: Any) -> None:
        first = -self.seen % self.interval  # the count carries on from the previous batch
        for sample in outputs[first :: self.interval]:
            image = _picture_of(sample, runner.test_dataloader.dataset)
            self._draw(runner, image, sample, self.file_for(sample) if self.saves else None)
        self.seen += len(outputs)

    def _draw(self, runner: Runner, image: np.ndarray, sample: Any, file: Path | None) -> None:
        visualizer, name = (
            runner.visualizer,
            printable(Path(sample.get('img_path') or 'image').name),
        )
        task, min_score = find_task(runner.cfg), self.options.get('pred_score_thr', 0.3)
        labels = task.prediction(sample, min_score, 1) if task else Labels()
        if not are_large(len(labels.run_lengths or ()), image.shape):
            draw = getattr(visualizer, 'visualize_cls', visualizer.add_datasample)
            out_file = file and str(file)
            draw(name=name, image=image, data_sample=sample, out_file=out_file, **self.options)
            return
        # The visualizer would make an array of the image's size for each mask.
        picture = overlay(image, labels, visualizer.dataset_meta['classes'])
        if file:
            picture.save(file, compress_level=1)
        if self.options.get('show'):
            visualizer.show(np.asarray(picture), name, self.options.get('wait_time', 0))


def _picture_of(sample: Any, dataset: Any) -> np.ndarray:
    if (path := sample.get('img_path')) is None:  # the data set holds RGB arrays, as CIFAR does
        return displayable(np.atleast_3d(dataset.get_data_info(sample.sample_idx)['img']))
    step = next(leaves(dataset)).pipeline.transforms[0]
    return np.ascontiguousarray(displayable(reader_of(step, path).read(path)))


def names_as_text() -> Any:
    """A context in which a class called `$x^$` is drawn as it is, not parsed as a formula."""
    return matplotlib.rc_context({'text.parse_math': False})


def written_by_test(cfg: Config) -> tuple[list[str], list[str]]:
    """The files, and the folders of files, that a test writes outside its own dated folder."""
    files: list[str | None] = []
    folders: list[str | None] = []
    if cfg.get('runner_type', 'RecipeRunner') != 'RecipeRunner':  # which dumps no config in a test
        files.append(str(Path(cfg.work_dir, Path(cfg.filename).name)))
    for metric in nodes(cfg.get('test_evaluator')):
        files.append(metric.get('out_file_path'))
        folders.append(metric.get('output_dir'))
        if prefix := metric.get('outfile_prefix'):
            files += [f'{prefix}.{kind}.json' for kind in ('bbox', 'segm', 'panoptic', 'gt')]
    for hook in nodes([cfg.get('default_hooks'), cfg.get('custom_hooks')]):
        if type_name(hook) in ('SaveMasksHook', 'SavePicturesHook') or hook.get('enable'):
            folders.append(hook.get('out_dir'))
        elif hook.get('draw') and Path(hook.get('test_out_dir') or '').is_absolute():
            folders.append(hook['test_out_dir'])
    return [file for file in files if file], [folder for folder in folders if folder]
