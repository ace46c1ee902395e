"""The warm start: what an earlier process has compiled is taken from the cache, if provably right.

`modules` skips the passes, and `frames` skips Dynamo too.
"""
