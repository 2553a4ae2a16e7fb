"""Libraries that only some of compression needs."""

import importlib
from typing import Any

from ortlite.framework.status import Error, StatusCode


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        message = f'{purpose} needs {module.partition(".")[0]}; run pip install "ortlite[{extra}]"'
        raise Error(StatusCode.FAIL, message) from None
