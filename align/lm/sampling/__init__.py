"""Sampling replies, and the key-value cache."""
