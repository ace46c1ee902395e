"""Turns writes and views into ops on values."""
