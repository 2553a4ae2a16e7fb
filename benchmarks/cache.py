"""Downloaded and derived models, kept in the user's cache folder."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx


class UnavailableError(Exception):
    """This machine lacks what a case needs, such as a network or an exporter."""


def cache_folder() -> Path:
    if chosen := os.environ.get("ORTLITE_BENCHMARK_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ortlite-benchmarks"


def cached(name: str, build: Callable[[], onnx.ModelProto]) -> Path:
    """The file of the model called `name`, which `build` makes if it is not there yet."""
    path = cache_folder() / f"{name}.onnx"
    if not path.exists():
        model = build()
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(model.SerializeToString())
            draft.replace(path)
    return path


def download(repository: str, filename: str) -> Path:
    """A file of a repository on huggingface.co. The network is used only the first time."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(path := try_to_load_from_cache(repository, filename), str):
        return Path(path)
    try:
        return Path(hf_hub_download(repository, filename))
    except OSError as error:
        raise UnavailableError(f"cannot download {filename} of {repository}: {error}") from error
