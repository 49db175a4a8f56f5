"""OpenCLIP 4.3 gives DDP a `device_ids` on a CPU too, which DDP refuses."""

from typing import Any

from open_clip.task import TrainingTask

_prepare_distributed = TrainingTask.prepare_distributed


def patch() -> None:
    def prepare_distributed(self: TrainingTask, device_ids: list[Any], **options: Any) -> Any:
        on_cpu = device_ids[0].type == 'cpu'
        return _prepare_distributed(self, None if on_cpu else device_ids, **options)

    TrainingTask.prepare_distributed = prepare_distributed
