"""TD3 (Fujimoto et al. 2018): DDPG with three cures for overestimated Q-values.

The target takes the lower of two critics, its actions are smoothed with noise, and the actor is updated less often.
"""

import torch
from torch import Tensor

from align.agents.ddpg import DDPG
from align.agents.parts.environments import Transitions
from align.options.agents import TD3Options


class TD3(DDPG[TD3Options]):
    critic_count = 2
    updates: Tensor

    def build(self) -> None:
        super().build()
        self.register_buffer("updates", torch.tensor(0))

    def update(self, batch: Transitions) -> float:
        loss = self.update_critics(batch, self.target_actions(batch.next_observations))
        self.updates += 1
        if self.updates % self.options.policy_delay == 0:
            self.update_actor(batch)
        return loss

    def target_actions(self, observations: Tensor) -> Tensor:
        actions = self.target_actor(observations)
        bound = self.options.target_noise_clip
        noise = (self.options.target_noise * torch.randn_like(actions)).clamp(-bound, bound)
        return (actions + noise).clamp(-1, 1)
