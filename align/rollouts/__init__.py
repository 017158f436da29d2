"""Sampling episodes from a policy, and collecting them with their scores for training. Start at `episodes`."""
