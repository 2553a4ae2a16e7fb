"""What the readers of samples share."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ortlite.framework.status import Error, StatusCode, invalid_argument
from ortlite.graph.ir import Graph, ValueType

_Item = TypeVar("_Item")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Failures to read or decode in the block name the file."""
    try:
        yield
    except OSError as error:
        raise Error(StatusCode.NO_SUCH_FILE, f"{path}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise invalid_argument(f"{path} is not UTF-8 text; save it as that") from None
    except json.JSONDecodeError as error:
        raise invalid_argument(f"{path} is not JSON: {error}") from None


def required_inputs(graph: Graph) -> dict[str, ValueType]:
    return {name: graph.types[name] for name in graph.inputs if name not in graph.defaults}


def fixed_size(declared: ValueType, axis: int) -> int | None:
    size: Any = declared.shape[axis] if declared.shape else None
    return size if isinstance(size, int) else None


def shuffled_groups(items: Sequence[_Item], size: int, seed: int) -> Iterator[list[_Item]]:
    """As many items as a feed takes. A last group that is not full is left out."""
    order = np.random.default_rng(seed).permutation(len(items))
    for start in range(0, len(items) - size + 1, size):
        yield [items[index] for index in order[start : start + size]]


def one_of(places: Sequence[object]) -> str:
    return " or ".join(map(str, places))


def beside(model: Path, name: str, option: str) -> Path:
    """A file that comes with a model: in its folder, or above it, as on Hugging Face."""
    for folder in model.absolute().parents[:2]:
        if (folder / name).is_file():
            return folder / name
    raise invalid_argument(f"there is no {name} beside it; name one with {option}")
