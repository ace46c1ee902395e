"""`jvp` and `vmap`, from function to function. They compose with `vjp` in any order."""
