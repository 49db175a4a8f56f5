"""Early stopping that waits for a model to start scoring."""

from mmengine.hooks import EarlyStoppingHook
from mmengine.registry import HOOKS


@HOOKS.register_module()
class StopOnPlateauHook(EarlyStoppingHook):
    """Counts only from the first score above 0. A detector's AP can stay at 0 for many epochs."""

    def _check_stop_condition(self, current_score: float) -> tuple[bool, str]:
        if current_score == 0 and self.best_score <= 0:
            return False, ''
        return super()._check_stop_condition(current_score)
