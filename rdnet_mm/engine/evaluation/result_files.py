"""Hooks that save the masks and pictures of `test`, and the list of all paths that it writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import mmcv
import numpy as np
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from PIL import Image

from rdnet_mm.cfg.walk import nodes, type_name
from rdnet_mm.data.inputs import result_names
from rdnet_mm.tasks import task_of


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
        options: For the visualizer's drawing method.
    """

    def __init__(self, out_dir: str, interval: int = 1, **options: Any) -> None:
        super().__init__(out_dir)
        self.interval, self.options, self.seen = interval, options, 0

    def after_test_iter(self, runner: Runner, outputs: Sequence[Any], **_: Any) -> None:
        visualizer = runner.visualizer
        draw = getattr(visualizer, 'visualize_cls', visualizer.add_datasample)
        first = -self.seen % self.interval  # the count carries on from the previous batch
        for sample in outputs[first :: self.interval]:
            if sample.get('img_path') is None:  # the data set holds RGB arrays, as CIFAR does
                image = runner.test_dataloader.dataset.get_data_info(sample.sample_idx)['img']
            else:
                image = mmcv.imread(sample.img_path, channel_order='rgb')
            file = self.file_for(sample)
            draw(
                name=file.name, image=image, data_sample=sample, out_file=str(file), **self.options
            )
        self.seen += len(outputs)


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
