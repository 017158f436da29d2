"""Tests of a loss and an advantage against exact answers.

Each property is one call, which takes `loss`, `advantage`, `settings` and `seed`. It returns what it measured, or
raises `AssertionError`:

    def test_my_loss_is_clipped():
        align.checks.clipping(loss=my_loss)
"""

from align.checks.algebra import clipping, gradient, masking, micro_batches
from align.checks.learning import bandit, cartpole, gridworld, token_game

__all__ = ["bandit", "cartpole", "clipping", "gradient", "gridworld", "masking", "micro_batches", "token_game"]
