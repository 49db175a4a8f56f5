"""`Task`: everything that the rest of the package needs to know about one toolbox."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from mmengine.config import Config

from rdnet_mm.data.labels import Labels
from rdnet_mm.data.tiles import Shape
from rdnet_mm.errors import UserError
from rdnet_mm.tasks.export import Exporter
from rdnet_mm.tasks.inference import Inference
from rdnet_mm.tasks.recipe import Recipe


def dump_predictions(cfg: Config, metrics: list[Any], out: str, kind: str = 'DumpResults') -> None:
    """Make `test` pickle its predictions into `out`, with the metric of type `kind`."""
    if not out.endswith(('.pkl', '.pickle')):
        raise UserError(f'--out {out} must be a .pkl file.')
    cfg.test_evaluator = [*metrics, {'type': kind, 'out_file_path': out}]


@dataclass(frozen=True, kw_only=True)
class Task:
    """One task, on one toolbox. Its module must import even when that toolbox is not installed.

    `safe_types`, `make_data_safe`, `data_problems`, `prepare_model` and `trial_metrics` go by the
    types that they find. The engine applies those of every task to every config, because a config
    may borrow parts from another toolbox, as mmyolo's do from mmdet.
    """

    #: As in `--task seg`.
    name: str
    #: The package, which is also a config's `default_scope`.
    toolbox: str
    title: str
    #: What `check` counts for each class.
    unit: str
    #: The modules under `rdnet_mm` that register our parts with the toolbox.
    modules: Sequence[str] = ()
    #: What `new` and `swap` need.
    recipe: Recipe
    #: The lowest scores that `demo` accepts, by metric.
    demo_goals: Mapping[str, float] = field(default_factory=dict)

    # Inputs and labels

    #: Whether predictions have positions in the image, as pixels and boxes do.
    dense: bool = True
    #: The input size at which papers report a model's cost.
    paper_shape: Callable[[Config], Shape]
    #: An input size that the network gets in normal use.
    input_shape: Callable[[Config], Shape]
    #: Whether the input size changes from one training step to the next.
    sizes_vary: bool = False
    #: The fewest classes that a head can have. A segmentor with one logit has two.
    min_classes: int = 1
    #: (shape, number of classes) -> a data sample with random labels.
    random_sample: Callable[[Shape, int], Any]
    #: data sample -> its ground truth.
    truth: Callable[[Any], Labels]
    #: (data sample, lowest score of an instance, number of top classes) -> its prediction.
    prediction: Callable[[Any, float, int], Labels]

    # Replacements for stock parts

    #: Stock type -> our faster one, which has the same arguments, weights and results.
    fast_types: Mapping[str, str] = field(default_factory=dict)
    #: Stock type in a model that can be silently wrong -> our replacement, with its scope.
    safe_types: Mapping[str, str] = field(default_factory=dict)
    #: Edits one split's (data loader config, list of metric configs) in the same spirit.
    make_data_safe: Callable[[Any, list[Any]], None] = lambda loader, metrics: None

    # Training

    #: The data loader settings that the toolbox's own scripts fill in.
    loader_defaults: Callable[[], Mapping[str, Any]] = dict
    #: (config, split, built data set) -> why the config cannot be used with that data.
    data_problems: Callable[[Config, str, Any], Iterable[str]] = lambda cfg, split, dataset: ()
    #: Adapts a (model, built training set) before the first step.
    prepare_model: Callable[[Any, Any], None] = lambda model, dataset: None
    #: More default hooks for our runner, by name. A config's `default_hooks` may set one to None.
    hooks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: The metrics that can score a single batch, and that keep no state from having done so.
    trial_metrics: Sequence[str] = ()

    # `test`

    #: Runs the model, in validation and `predict` too.
    inference: Inference = field(default_factory=Inference)
    #: config -> the model config that merges test-time augmentations.
    tta_model: Callable[[Config], Mapping[str, Any]]
    visualizer: str
    #: Edits (config, its test metrics, path) for `test --out PATH`.
    keep_predictions: Callable[[Config, list[Any], str], None] = dump_predictions

    # `predict`

    #: The default batch size on a CPU, and on an accelerator.
    predict_batch: tuple[int, int] = (1, 4)
    #: (config, class names) -> the classes' ids, for a checkpoint that stores none.
    category_ids: Callable[[Config, Sequence[str]], Iterable[int]] = lambda _, n: range(len(n))
    #: (labels, class ids, class names) -> an image's entries in results.json. None: no such file.
    json_entries: Callable[[Labels, Sequence[int], Sequence[str]], list[Any]] | None = None

    # `export` and `profile`

    #: The graph that `export` writes.
    exporter: Exporter = field(default_factory=Exporter)
    #: Runs (model, preprocessed batch) as papers count its cost, without post-processing.
    forward: Callable[[Any, Any], Any] = lambda model, data: model(**data, mode='tensor')

    def random_batch(self, count: int, shape: Shape, classes: int, channels: int = 3) -> Any:
        """`count` random images with random labels, as a data loader would give them."""
        samples = [self.random_sample(shape, classes) for _ in range(count)]
        metainfo = {'img_shape': shape, 'ori_shape': shape, 'scale_factor': (1.0, 1.0)}
        for sample in samples:
            sample.set_metainfo(metainfo)
        images = [torch.randint(256, (channels, *shape), dtype=torch.uint8) for _ in range(count)]
        return {'inputs': images, 'data_samples': samples}
