"""Ops that run a user's kernel, or follow a user's gradient rule."""
