"""Write a new backbone into a model's config, with the outputs that its necks and heads read."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from mmengine.config import Config, ConfigDict

from rdnet_mm.authoring import wiring
from rdnet_mm.cfg.walk import type_name
from rdnet_mm.errors import UserError
from rdnet_mm.tasks import task_of
from rdnet_mm.weights.backbones import BackboneSpec


def replace_backbone(cfg: Config, spec: BackboneSpec, outputs: list[wiring.Output]) -> list[str]:
    """Put `spec` in place of the backbone that gave `outputs`. Returns a line for each change."""
    model, task = cfg.model, task_of(cfg)
    old, before = model.backbone, deepcopy(model)
    old_strides = [output.stride for output in outputs]
    options = dict(spec.task_options.get(task.name, {}))
    fit_pooling = task.recipe.fit_pooling
    can_pool, pooled = bool(spec.pooling_options), False
    if fit_pooling and fit_pooling(model, old_strides[-1] is None, can_pool):
        outputs = [outputs[-1]._replace(stride=32)]  # a head that reads a vector needs no finer map
        options.update(spec.pooling_options)
        pooled = can_pool
    output_stride, stages = _choose_stages(cfg, outputs)
    new: dict[str, Any] = {'type': f'mmpretrain.{spec.type}', 'arch': spec.arch}
    new['out_indices'] = tuple(sorted(set(stages.values())))
    if output_stride != 32:
        new['output_stride'] = output_stride
    if old.get('in_channels', 3) != 3:
        new['in_channels'] = old.in_channels
    if old.get('with_cp'):  # the model may not fit in memory without it
        new['with_cp'] = True
    frozen = old.get('frozen_stages', -1)
    if frozen > 1:  # detectors freeze one stage of a ResNet by convention, so 1 is dropped
        new['frozen_stages'] = min(frozen, 4)
    if spec.drop_path_rate:  # a recipe that has turned it off keeps it off
        new['drop_path_rate'] = 0.0 if old.get('drop_path_rate') == 0 else spec.drop_path_rate
    new.update(options)
    model.backbone = ConfigDict(new, init_cfg={'type': 'Pretrained', 'checkpoint': spec.weights})

    widths = spec.widths(pooled)
    fed = _rewire(cfg, before, outputs, [widths[stages.get(i, 3)] for i in range(len(outputs))])
    if 'out_norm_cfg' in new and len(fed) < len(outputs):
        # The norm of an output that nothing reads would get no gradient, which DDP refuses.
        model.backbone.out_norm_indices = tuple(stages[i] for i in fed)
    if not before.get('neck'):
        for head in wiring.readers(wiring.heads(model)):
            if (read := wiring.indices_read(head, len(outputs))) is not None:
                moved = [new['out_indices'].index(stages[i]) for i in read]
                if moved != read or len(new['out_indices']) != len(outputs):
                    head['in_index'] = moved[0] if isinstance(head['in_index'], int) else moved

    strides = [wiring.stage_strides(output_stride)[i] for i in new['out_indices']]
    changes = [
        f'backbone: {type_name(old)} ({_describe(old_strides)}) → {spec.type} {spec.arch} '
        f'({_describe([None] if pooled else strides)}), from {spec.weights}'
    ]
    if frozen > 0:
        changes.append(f'frozen_stages: {frozen} → {new.get("frozen_stages", "none")}')
    if (old_strides[-1] or 32) < strides[-1]:
        changes.append('input: the last map is now coarser, so resize small images in the pipeline')
    return changes + [
        f'{key}: {"removed" if model[key] is None else "rewired to the new features"}'
        for key in model
        if key != 'backbone' and model[key] != before.get(key)
    ]


def _describe(strides: Sequence[int | None]) -> str:
    return 'a pooled vector' if strides[-1] is None else f'strides {strides}'


def _choose_stages(cfg: Config, outputs: list[wiring.Output]) -> tuple[int, dict[int, int]]:
    """The new `output_stride`, and the new stage for each old output that has to be replaced."""
    everything = list(range(len(outputs)))
    reads = [wiring.indices_read(head, len(outputs)) for head in wiring.heads(cfg.model)]
    by_index = not cfg.model.get('neck') and reads and all(reads)
    used = sorted({i for read in reads for i in read or ()}) if by_index else everything
    if by_index and len(outputs) <= 4:  # keep every `in_index`, if each output has a match
        with suppress(UserError):
            output_stride, stages = wiring.match_stages(outputs, everything)
            if _is_exact(outputs, output_stride, stages):
                used = everything
    output_stride, stages = wiring.match_stages(outputs, used)
    if len(outputs) > 1 and len({o.stride for o in outputs}) == 1:
        raise UserError(f'its backbone gives {len(outputs)} maps of one size, as a ViT does.')
    if not by_index and not _is_exact(outputs, output_stride, stages):
        raise UserError(
            f'its neck or head needs strides {[o.stride for o in outputs]} in that order, '
            'which the new backbone does not give.'
        )
    return output_stride, stages


def _is_exact(outputs: list[wiring.Output], output_stride: int, stages: dict[int, int]) -> bool:
    """Whether each output gets a stage of its own, in the same order and of the same stride."""
    ours, order = wiring.stage_strides(output_stride), [stages[i] for i in sorted(stages)]
    return order == sorted(set(order)) and all(ours[stages[i]] == outputs[i].stride for i in stages)


def _rewire(cfg: Config, before: Any, outputs: list[wiring.Output], new: list[int]) -> list[int]:
    """Give the necks and heads their `new` input channels. Returns which `outputs` they read."""
    old, strides = [o.channels for o in outputs], [o.stride for o in outputs]
    read = list(range(len(outputs)))
    if before.get('neck') and cfg.model.get('neck'):
        necks = before.neck, cfg.model.neck
        old_neck, new_neck = (neck[0] if isinstance(neck, list) else neck for neck in necks)
        wiring.rewire(new_neck, old, new)
        # Some necks pass their inputs on, to heads that then need rewiring too.
        side = task_of(cfg).recipe.trial_size
        old, _ = wiring.probe_neck(old_neck, old, strides, side)
        new, read = wiring.probe_neck(new_neck, new, strides, side)
    if old != new:
        for head in wiring.readers(wiring.heads(cfg.model)):
            wiring.rewire(head, old, new)
    return read
