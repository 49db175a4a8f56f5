"""The recipe that both generators share: a Wasserstein GAN with a one-sided gradient penalty."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from projects.wgan.networks import GENERATORS, LATENT_SIZE, Critic
from rdnet_mm.errors import UserError

PENALTY_WEIGHT = 10
BETAS = 0.0, 0.9


@dataclass(frozen=True)
class Recipe:
    """The settings of a run. The defaults are the full setting.

    Attributes:
        steps: Updates of the generator. The learning rates fall linearly to 0 over them.
        critic_steps: Updates of the critic before each update of the generator.
        amp: Train the generator in bfloat16. The critic and its penalty stay in float32.
        shrink: Divides the width of every network.
        scorer: The network whose features give IS and FID, as `Scorer` names it.
        samples: Images generated for each score.
        scores: How many times to score and save during training.
    """

    steps: int = 100_000
    critic_steps: int = 5
    batch_size: int = 64
    lr: float = 2e-4
    critic_lr: float = 2e-4
    amp: bool = False
    shrink: int = 1
    seed: int = 0
    scorer: str = 'inception'
    samples: int = 50_000
    scores: int = 20

    def __post_init__(self) -> None:
        if not (self.lr > 0 and self.critic_lr > 0):
            raise UserError(f'--lr {self.lr} and --critic-lr {self.critic_lr} must be positive.')


def gradient_penalty(critic: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor) -> Tensor:
    """The mean of max(‖∇critic‖ − 1, 0)², at a random point between each real and fake image.

    It is one-sided, unlike WGAN-GP's. A critic that is also held to a slope of at least 1 is slow
    to reverse a slope that points the wrong way.
    """
    between = real.lerp(fake, torch.rand_like(real[:, :1, :1, :1])).requires_grad_()
    (gradient,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return (gradient.flatten(1).norm(dim=1) - 1).relu().square().mean()


class GAN:
    """One of `GENERATORS`, its critic, and their optimizers."""

    def __init__(self, name: str, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device = recipe, device
        torch.manual_seed(recipe.seed)
        self.critic = Critic(recipe.shrink).to(device)  # first, so it is equal for both generators
        self.generator = GENERATORS[name](recipe.shrink).to(device)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), betas=BETAS)
        self.generator_optimizer = torch.optim.Adam(self.generator.parameters(), betas=BETAS)

    def train_step(self, step: int, images: Tensor) -> None:
        """Update the critic and then the generator, on batches of (N, 3, 32, 32) uint8 `images`."""
        recipe = self.recipe
        # Both generators then see the same batches and noise, and a resumed run loses nothing.
        torch.manual_seed(recipe.seed * recipe.steps + step)
        decay = 1 - step / recipe.steps
        self.generator_optimizer.param_groups[0]['lr'] = recipe.lr * decay
        self.critic_optimizer.param_groups[0]['lr'] = recipe.critic_lr * decay

        for _ in range(recipe.critic_steps):
            chosen = torch.randint(len(images), (recipe.batch_size,), device=self.device)
            real = images[chosen] / 127.5 - 1
            with torch.no_grad():
                fake = self._generate()
            real_scores, fake_scores = self.critic(torch.cat([real, fake])).chunk(2)
            penalty = gradient_penalty(self.critic, real, fake)
            loss = fake_scores.mean() - real_scores.mean() + PENALTY_WEIGHT * penalty
            _minimise(loss, self.critic_optimizer)
        _minimise(-self.critic(self._generate()).mean(), self.generator_optimizer)

    def _generate(self) -> Tensor:
        noise = torch.randn(self.recipe.batch_size, LATENT_SIZE, device=self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.recipe.amp):
            return self.generator(noise).float()

    @torch.no_grad()
    def sample(self, count: int) -> Tensor:
        """(count, 3, 32, 32) uint8 images, from the same noise on every call."""
        seeded = torch.Generator().manual_seed(self.recipe.seed)
        noise = torch.randn(count, LATENT_SIZE, generator=seeded).to(self.device)
        self.generator.eval()
        batches = map(self.generator, noise.split(self.recipe.batch_size))
        images = torch.cat([((batch + 1) * 127.5).round().byte() for batch in batches])
        self.generator.train()
        return images

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name).state_dict() for name in _STATEFUL}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _STATEFUL:
            getattr(self, name).load_state_dict(state[name])


_STATEFUL = 'generator', 'critic', 'generator_optimizer', 'critic_optimizer'


def _minimise(loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]['params'])
    optimizer.step()
