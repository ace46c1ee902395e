"""The passes that choose layouts, order and buffers."""
