"""All that differs between segmentation, detection and classification, and how to look it up.

This module imports no torch, so that `--help` can list the tasks.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from rdnet_mm.errors import UserError

if TYPE_CHECKING:
    from mmengine.config import Config

    from rdnet_mm.tasks.base import Task

#: Each task's name, and the module that defines its `TASK`. A new task is one more entry.
TASKS = {name: f'{__name__}.{name}.task' for name in ('seg', 'det', 'cls')}


def task_named(name: str) -> Task:
    if name not in TASKS:
        raise UserError(f'There is no task {name!r}. The tasks are {", ".join(TASKS)}.')
    return import_module(TASKS[name]).TASK


def all_tasks() -> list[Task]:
    return [task_named(name) for name in TASKS]


def find_task(cfg: Config) -> Task | None:
    """The config's task, or None for another toolbox, which `train` and `test` can still run."""
    return next((task for task in all_tasks() if task.toolbox == cfg.get('default_scope')), None)


def task_of(cfg: Config) -> Task:
    """The config's task. An unknown toolbox is an error."""
    if task := find_task(cfg):
        return task
    scope, known = cfg.get('default_scope'), ', '.join(task.toolbox for task in all_tasks())
    raise UserError(f"The config's `default_scope` is {scope!r}, which is not one of {known}.")
