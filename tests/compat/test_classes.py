from importlib import import_module

from torch import nn

from rdnet_mm.compat.classes import imported_classes
from rdnet_mm.engine.checkpoints.resume import UNSAVED_HOOKS
from rdnet_mm.engine.training.batching import COMPOSING_SAMPLERS
from rdnet_mm.engine.training.hook_schedule import SCHEDULED_HOOKS
from rdnet_mm.engine.training.samplers import STATELESS_SAMPLERS


def test_a_class_of_a_module_that_is_not_imported_is_left_out():
    assert imported_classes('absent.module.Class', 'torch.nn.Linear') == (nn.Linear,)


def test_every_class_that_training_names_exists():
    for name in (*UNSAVED_HOOKS, *COMPOSING_SAMPLERS, *SCHEDULED_HOOKS, *STATELESS_SAMPLERS):
        module, _, short_name = name.rpartition('.')
        import_module(module)
        assert [found.__name__ for found in imported_classes(name)] == [short_name]
