"""Stopping a run whose policy has moved too far from the starting model."""

from align.options.training import Online, kl_per_token


def exceeded_kl_budget(options: Online, kl: float, length: float) -> str | None:
    """Name the budget that a rollout has passed, if any, and say how to go on.

    `kl` is in nats a reply, and `length` is the replies' mean length in tokens.
    """
    budgets = [
        ("--kl-budget", options.kl_budget, kl),
        ("--token-kl-budget", options.token_kl_budget, kl_per_token(kl, length)),
    ]
    for option, budget, spent in budgets:
        if budget is not None and spent > budget:
            return f"the KL passed {option} {budget:g} (to go on, run it again with a higher one, or none)"
    return None
