"""Whole-number arithmetic for sizes."""


def divide_up(count: int, size: int) -> int:
    """How many pieces of `size` it takes to cover `count`."""
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
