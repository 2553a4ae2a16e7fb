"""Samples as a folder of pictures, prepared as a preprocessor_config.json says."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ortlite.compress.extras import import_extra
from ortlite.compress.samples import Feeds, LocatedFeeds
from ortlite.compress.sources.files import (
    fixed_size,
    one_of,
    reading,
    required_inputs,
    shuffled_groups,
)
from ortlite.framework.arrays import Array
from ortlite.framework.status import invalid_argument
from ortlite.graph.ir import Graph

_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_BILINEAR = 2
_CROPPED_BELOW = 384  # From this size on, `crop_pct` is ignored.


def image_feeds(folder: Path, config_path: Path, graph: Graph, seed: int) -> Iterator[Feeds]:
    """Pictures in subfolders count too."""
    inputs = required_inputs(graph)
    if len(inputs) != 1:
        raise invalid_argument(
            f"images give one input, but the model takes {', '.join(map(repr, inputs))}; "
            "prepare its inputs yourself, and use --data"
        )
    ((name, declared),) = inputs.items()
    if not folder.is_dir():
        raise invalid_argument(f"{folder} is not a folder")
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and path.is_file()
    )
    if not paths:
        raise invalid_argument(f"{folder} has no file that ends in {', '.join(_SUFFIXES)}")
    prepare, size = Preprocessor(config_path), fixed_size(declared, 0) or 1
    channels_last = fixed_size(declared, -1) == 3
    for group in shuffled_groups(paths, size, seed):
        pictures = [prepare(path) for path in group]
        if len({picture.shape for picture in pictures}) > 1:
            raise invalid_argument(
                f"the model takes {size} pictures at once, but {config_path} leaves their sizes "
                "different; make it crop them"
            )
        pixels = np.moveaxis(np.stack(pictures), 1, -1) if channels_last else np.stack(pictures)
        if np.issubdtype(declared.dtype, np.integer) and (pixels % 1).any():
            raise invalid_argument(
                f"the model takes {declared.dtype} pixels, but {config_path} makes fractions of "
                "them; set its do_rescale and do_normalize to false"
            )
        yield LocatedFeeds({name: pixels.astype(declared.dtype)}, one_of(group))


class Preprocessor:
    """Resizes, crops, rescales and normalises, as Hugging Face's image processors do."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pillow = import_extra("PIL.Image", "images", "reading images")
        with reading(path):
            self._config = json.loads(path.read_text("utf-8-sig"))
        if not isinstance(self._config, dict) or "size" not in self._config:
            raise invalid_argument(f"{path} gives no size, so it is no image model's preprocessor")

    def __call__(self, path: Path) -> Array:
        """The picture as float32 [3, height, width]."""
        try:
            with warnings.catch_warnings(action="ignore"), self._pillow.open(path) as file:
                image = import_extra("PIL.ImageOps", "images", "").exif_transpose(file)
                image = image.convert("RGB")
        except (OSError, ValueError, SyntaxError, self._pillow.DecompressionBombError) as error:
            raise invalid_argument(f"{path} cannot be read as a picture: {error}") from None
        try:
            return self._normalized(self._resized(image))
        except (KeyError, TypeError, ValueError, ArithmeticError) as error:
            raise invalid_argument(
                f"{self._path} asks for steps that are not understood ({error!r}); "
                "prepare the inputs yourself, and use --data"
            ) from None

    def _resized(self, image: Any) -> Any:
        config = self._config
        size, crop = config["size"], config["crop_size"] if config.get("do_center_crop") else None
        if isinstance(size, int):
            # A bare number is the shorter edge where a crop follows, and otherwise both edges.
            size = {"shortest_edge": size} if crop or "crop_pct" in config else _square(size)
        if "crop_pct" in config and (edge := size.get("shortest_edge")):
            size, crop = {"shortest_edge": int(edge / config["crop_pct"])}, edge
            size = size if edge < _CROPPED_BELOW else _square(edge)
        if "shortest_edge" in size:
            edge, (short, long) = size["shortest_edge"], sorted(image.size)
            edge = min(edge, size.get("longest_edge", np.inf) * short / long)
            width, height = (int(edge * side / short) for side in image.size)
        else:
            width, height = size["width"], size["height"]
        if config.get("do_resize", True):
            image = image.resize((width, height), config.get("resample", _BILINEAR))
        if crop:
            crop = _square(crop) if isinstance(crop, int) else crop
            left, top = (image.width - crop["width"]) // 2, (image.height - crop["height"]) // 2
            image = image.crop((left, top, left + crop["width"], top + crop["height"]))
        return image

    def _normalized(self, image: Any) -> Array:
        config, pixels = self._config, np.asarray(image, np.float32)
        if config.get("do_rescale", True):
            pixels = pixels * config.get("rescale_factor", 1 / 255)
        if config.get("do_normalize", "image_mean" in config):
            pixels = (pixels - config["image_mean"]) / config["image_std"]
        if config.get("do_flip_channel_order"):
            pixels = pixels[..., ::-1]
        return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)


def _square(edge: int) -> dict[str, int]:
    return {"height": edge, "width": edge}
