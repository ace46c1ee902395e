"""What passes do with branches and loops."""
