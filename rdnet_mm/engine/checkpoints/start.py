"""Decide how a training run starts, and prepare its work folder to match."""

from dataclasses import dataclass
from pathlib import Path

from mmengine.dist import barrier
from mmengine.runner import Runner

from rdnet_mm.cfg.walk import nodes
from rdnet_mm.engine.checkpoints.resume import Resume
from rdnet_mm.engine.checkpoints.save import checkpoint_location
from rdnet_mm.engine.checkpoints.work_dir import checkpoints_in, position, progress, set_aside
from rdnet_mm.errors import UserError, some


@dataclass(frozen=True)
class Start:
    """A run starts from a model's `weights`, from a checkpoint to `resume`, or else fresh."""

    weights: str | None = None
    resume: Resume | None = None

    @classmethod
    def decide(cls, runner: Runner) -> 'Start':
        """Read the `resume` and `load_from` settings, which mmengine keeps on the runner."""
        wanted, weights = runner._resume, runner._load_from
        resume = Resume.find(runner, None if wanted == 'auto' else weights) if wanted else None
        start = cls(resume=resume) if resume else cls(weights=weights)
        # mmengine and its hooks, such as `EMAHook`, read these two.
        runner._resume, runner._load_from = bool(resume), start.weights
        return start

    def clear_folder(self, runner: Runner) -> None:
        """Move aside the checkpoints that this run does not continue, so none is overwritten."""
        folder, template = checkpoint_location(runner)
        if runner.rank == 0:
            for partial in folder.glob('.*.partial'):
                partial.unlink()
            others = checkpoints_in(folder, template, best=True)
            if not self.resume:
                self._refuse_to_move_inputs(runner, others)
            elif Path(self.resume.source).resolve().parent == folder.resolve():
                reached = position(self.resume.checkpoint['meta'])[:2]
                others = [path for path in others if progress(path)[:2] > reached]
            if others:
                earlier = set_aside(others, folder / f'before_{runner.timestamp}')
                Path(runner.work_dir, 'last_checkpoint').unlink(missing_ok=True)
                runner.logger.info(f'Moved {some([path.name for path in others])} to {earlier}')
        barrier()

    def _refuse_to_move_inputs(self, runner: Runner, moving: list[Path]) -> None:
        pretrained = (node.get('checkpoint') for node in nodes(runner.cfg.get('model')))
        for source in filter(None, [self.weights, *pretrained]):
            if Path(source).resolve() in map(Path.resolve, moving):
                raise UserError(
                    f'This run starts from {source}, which is in its own work folder and would be '
                    'moved aside. Pass another `--work-dir`.'
                )
