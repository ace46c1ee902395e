"""Builds and launches definitions of nvFuser."""
