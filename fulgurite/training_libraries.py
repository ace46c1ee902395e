"""Kept until installed metadata no longer names it."""


def let_accelerate_name_the_backend() -> None:
    pass
