"""Predict with an exported ONNX file, from nothing but the file and its metadata.

The graph takes the place of the layers in a model of its task. So the resizing, the tiles and their
merging are those of a checkpoint.
"""

import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rdnet_mm.analysis.exported import onnx_session, run_session
from rdnet_mm.cfg.vetting import vetted
from rdnet_mm.compat.registered_types import NeedsConfig
from rdnet_mm.engine.checkpoints.load import check_format
from rdnet_mm.engine.network import Network, Scale
from rdnet_mm.errors import UserError, refusing
from rdnet_mm.tasks import task_named
from rdnet_mm.tasks.exported import Run, graph_support
from rdnet_mm.weights.files import METADATA_KEY
from rdnet_mm.weights.sources import fetch

_USE_CHECKPOINT = 'Predict with the checkpoint that it came from.'
#: The task of a file of format 1, which does not name it, by the number of axes of its logits.
_TASK_BY_AXES = {2: 'cls', 4: 'seg'}


def onnx_network(source: str, scale: Scale, top: int, probabilities: bool) -> Network:
    """The options are `Predictor`'s."""
    path = fetch(source)
    with refusing(f'Cannot read {source} as an ONNX file'):
        session = onnx_session(str(path))
    if not (text := session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)):
        raise UserError(f'{source} is not a file that `rdnet-mm export` wrote.')
    try:
        with refusing(f'The metadata of {source} is damaged'):
            metadata = json.loads(text, object_hook=_with_tuples)
            check_format(metadata, source)
            cfg, model = _rebuild(session, metadata, source)
            network = Network(cfg, model, scale, top, probabilities)
    except NeedsConfig as error:
        raise UserError(f'{source} cannot run alone: {error.reason}. {_USE_CHECKPOINT}') from error
    network.batch_size = network.task.predict_batch[0]  # it runs on the CPU
    return network


def _rebuild(session: Any, metadata: dict[str, Any], source: str) -> tuple[Any, Any]:
    """A config with the file's test pipeline, and a model around its graph."""
    output, steps = session.get_outputs()[0], metadata['preprocessing']
    if output.name not in ('logits', 'boxes'):
        raise UserError(
            f'{source} gives only feature maps, which are no predictions. {_USE_CHECKPOINT} Or '
            'export that again without --features and --backbone-only, if its head is supported.'
        )
    if steps.get('other'):
        raise NeedsConfig(source, f'its metadata does not describe its {steps["other"]}')
    task = task_named(metadata.get('task') or _TASK_BY_AXES[len(output.shape)])
    if not (support := graph_support(task.name)):
        raise NeedsConfig(source, f'the task {task.name} cannot predict from a graph')
    if 'postprocessing' not in metadata and task.dense and output.shape[1] == 1:
        raise UserError(
            f'{source} is from an earlier release, and lacks the threshold of its one-channel '
            'head. Export it again.'
        )
    read = {'type': 'LoadImage', **steps.get('read', {})}
    # The reader gives a photo as BGR, and bands in the file's order, which counts as RGB.
    swaps = (steps['channel_order'] == 'RGB') != bool(read.get('bands'))
    model = support.Exported(
        _runner(session, metadata, source),
        steps | {'swaps': swaps and metadata['shape'][0] == 3},
        {'channels': output.shape[1]} | metadata.get('postprocessing', {}),
    ).eval()
    model.dataset_meta = {key: _listed(value) for key, value in metadata['dataset_meta'].items()}
    settings = {
        'default_scope': task.toolbox,
        'model': {'test_cfg': model.test_cfg, 'data_preprocessor': {'size': metadata['shape'][1:]}},
        'test_dataloader': {'dataset': {'pipeline': [read, *steps['resize'], model.pack]}},
        'training_shape': metadata.get('training_shape'),
    }
    return vetted(settings, source), model


def _runner(session: Any, metadata: dict[str, Any], source: str) -> Run:
    _, height, width = metadata['shape']

    def run(images: Tensor) -> Sequence[Tensor]:
        if not metadata['dynamic_size'] and images.shape[2:] != (height, width):
            raise UserError(
                f'{source} takes only inputs of height {height} and width {width}, but an image '
                f'or its tile has height {images.shape[2]} and width {images.shape[3]} after the '
                "model's resizing. Export it again with "
                f'--shape {images.shape[2]} {images.shape[3]}, or predict with its checkpoint.'
            )
        return run_session(session, images)

    return run


def _with_tuples(node: dict[str, Any]) -> dict[str, Any]:
    """JSON has no tuples, and mmcv takes sizes as nothing else."""
    return {
        key: tuple(value)
        if isinstance(value, list) and all(isinstance(item, int | float) for item in value)
        else value
        for key, value in node.items()
    }


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
