"""Sampling replies from a policy, and collecting them with their scores for training."""
