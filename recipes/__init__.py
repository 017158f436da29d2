"""The shipped recipes. This folder installs as `align.recipes`."""
