"""The exported graph of a detector. The modules here need mmdet, so they load on first use."""

from typing import Any

from rdnet_mm.tasks.export import Exporter, Graph


def _graph(model: Any) -> Graph:
    from rdnet_mm.tasks.det.export.graph import WholeDetector

    return WholeDetector(model)


def _obstacle(model: Any, suffix: str) -> str | None:
    from rdnet_mm.tasks.det.export.support import unsupported_parts

    if part := next(unsupported_parts(model), None):
        reason = f'the graph does not reproduce {part}'
    elif suffix != '.onnx':
        reason = 'only an .onnx file can hold a whole detector'
    else:
        return None
    return f'The file has no boxes, only feature maps, because {reason}.'


EXPORTER = Exporter(_graph, obstacle=_obstacle)
