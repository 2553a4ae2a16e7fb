"""What the readers of samples share."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ortlite.framework.status import Error, StatusCode, invalid_argument
from ortlite.graph.ir import Graph, ValueType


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


def beside(model: Path, name: str, option: str) -> Path:
    """A file that comes with a model: in its folder, or above it, as on Hugging Face."""
    for folder in model.absolute().parents[:2]:
        if (folder / name).is_file():
            return folder / name
    raise invalid_argument(f"there is no {name} beside it; name one with {option}")
