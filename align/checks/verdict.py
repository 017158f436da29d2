"""How a property passes or fails."""


def require(holds: object, failure: str) -> None:
    """Unlike `assert`, this also runs under `python -O`."""
    if not holds:
        raise AssertionError(failure)
