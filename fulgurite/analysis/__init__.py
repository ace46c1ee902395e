"""Questions about a module, which never change it."""
