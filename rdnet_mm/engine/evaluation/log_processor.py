"""Log the scores of the current evaluation, unmixed with those of earlier ones."""

import re
from collections.abc import Mapping
from copy import copy
from typing import Any

from mmengine.registry import LOG_PROCESSORS
from mmengine.runner import LogProcessor

_TIMES = 'time', 'data_time'


@LOG_PROCESSORS.register_module()
class ScoreLogProcessor(LogProcessor):
    """Turns off mmengine's smoothing, which would average a val loss over past validations."""

    def get_log_after_epoch(self, *args: Any, **options: Any) -> tuple[dict[str, Any], str]:
        unsmoothed = copy(self)
        unsmoothed.mean_pattern = re.compile('(?!)')  # matches no name
        # Keep the statistics that have their own `log_name`, such as the best score so far.
        unsmoothed.custom_cfg = [
            entry
            for entry in self.custom_cfg
            if entry['data_src'] in _TIMES
            or entry.get('log_name', entry['data_src']) != entry['data_src']
        ]
        return LogProcessor.get_log_after_epoch(unsmoothed, *args, **options)


def forget_missing_scores(hub: Any, metrics: Mapping[str, Any]) -> None:
    """Drop stale scores that `metrics` lacks, as COCO's do when there are no detections."""
    current = {f'val/{name}' for name in (*metrics, *_TIMES)}
    for name in [name for name in hub.log_scalars if name.startswith('val/')]:
        if name not in current:
            del hub.log_scalars[name]
