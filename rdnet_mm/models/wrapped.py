"""Reach a model through the wrapper that distributes it."""

from typing import Any

from mmengine.model import is_model_wrapper


def unwrapped(model: Any) -> Any:
    """`model` without DDP or a wrapper like it."""
    return unwrapped(model.module) if is_model_wrapper(model) else model
