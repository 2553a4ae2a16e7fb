"""Hugging Face models through PyTorch's two ONNX exporters."""

import functools
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from benchmarks.cache import UnavailableError


def pretrained(repository: str, loader: str = "AutoModel", **options):
    """The PyTorch module that `transformers.<loader>` makes of a repository."""
    try:
        import torch  # noqa: F401
        import transformers
    except ImportError as error:
        raise UnavailableError(f'{error}; run pip install ".[benchmark]"') from error
    try:
        return getattr(transformers, loader).from_pretrained(repository, **options).eval()
    except OSError as error:
        raise UnavailableError(f"cannot download {repository}: {error}") from error


def export(
    module,
    feeds: Mapping[str, np.ndarray],
    outputs: Sequence[str],
    dynamic: Mapping[int, str] | Mapping[str, Mapping[int, str]],
    *,
    opset: int | None = 17,
) -> onnx.ModelProto:
    """Export `module` with TorchScript at `opset`, or with dynamo if that is None.

    `outputs` are fields of the module's result. `dynamic` names the axes that vary: those of every
    input alike, or of each by its name.
    """
    import torch

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, *inputs):
            result = self.model(**dict(zip(feeds, inputs, strict=True)))
            return tuple(result[name] for name in outputs)

    axes = {name: dict(dynamic.get(name, dynamic)) for name in feeds}
    if opset is None:
        dim = functools.cache(torch.export.Dim)
        shapes = tuple({axis: dim(name) for axis, name in each.items()} for each in axes.values())
        options = {"dynamo": True, "dynamic_shapes": (shapes,)}
    else:
        options = {"dynamo": False, "opset_version": opset, "dynamic_axes": axes}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        path = Path(folder, "model.onnx")
        torch.onnx.export(
            Positional().eval(),
            tuple(torch.from_numpy(value) for value in feeds.values()),
            str(path),
            input_names=list(feeds),
            output_names=list(outputs),
            verbose=False,
            **options,
        )
        return onnx.load(path)
