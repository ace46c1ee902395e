"""From `prim` ops to the `loop` dialect, and the passes on it that suit any target."""
