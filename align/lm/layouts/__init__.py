"""How a batch's tokens are laid out for a pass, and the probe that picks a layout."""
