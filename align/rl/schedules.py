"""How a rate changes over a run."""


def linear_decay(step: int, steps: int, warm_up: float = 0.0) -> float:
    """The share of the full rate at `step` (from 0): it rises over the first `warm_up` of the run, then falls to 0."""
    return max(0.0, min((step + 1) / max(warm_up * steps, 1.0), 1 - step / steps))
