"""What compiled code calls while it runs. It knows nothing of the IR."""
