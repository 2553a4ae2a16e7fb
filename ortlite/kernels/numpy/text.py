"""String and label operators that onnx's reference evaluator gets wrong, or lacks."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.common import filled
from ortlite.kernels.numpy.ml import DOMAIN
from ortlite.kernels.registry import kernel


def _dotted_lower(word: str, /) -> str:
    return word.replace("I", "\N{LATIN SMALL LETTER DOTLESS I}").replace("İ", "i").lower()


def _dotted_upper(word: str, /) -> str:
    return word.replace("i", "İ").upper()


@kernel("StringNormalizer")
def string_normalizer(
    x: Array,
    *,
    case_change_action: Literal["NONE", "LOWER", "UPPER"] = "NONE",
    is_case_sensitive: int = 0,
    stopwords: Sequence[str] = (),
    locale: str = "",
) -> Array:
    """Case follows Unicode's rules, in which Turkish and Azerbaijani keep the dot of an i."""
    if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
        raise ValueError("the input must be one row of strings")
    keeps_dot = re.split("[-_.]", locale)[0].lower() in ("tr", "az")
    lower, upper = (_dotted_lower, _dotted_upper) if keeps_dot else (str.lower, str.upper)
    fold = str if is_case_sensitive else lower
    change = {"LOWER": lower, "UPPER": upper}.get(case_change_action, str)
    dropped = set(map(fold, stopwords))
    kept = [change(word) for word in x.flat if fold(word) not in dropped] or [""]
    return np.array(kept, object).reshape(*x.shape[:-1], -1)


@kernel("StringSplit")
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    def split(text: str) -> list[str]:
        if delimiter:
            return text.split(delimiter, maxsplit) if text else []
        return text.strip().split(None, maxsplit)

    rows = list(map(split, x.flat))
    counts = np.array(list(map(len, rows)), np.int64).reshape(x.shape)
    parts = filled((*x.shape, counts.max(initial=0)), "", x.dtype)
    parts[np.arange(parts.shape[-1]) < counts[..., None]] = [part for row in rows for part in row]
    return parts, counts


def _look_up(x: Array, keys: Iterable[Any], values: Array, default: Any) -> Array:
    def comparable(key: Any) -> Any:
        return key if key == key else None  # every NaN is the one key

    table = dict(zip(map(comparable, keys), values.tolist(), strict=True))
    found = [table.get(comparable(key), default) for key in x.ravel().tolist()]
    return np.array(found, values.dtype).reshape(x.shape)


@kernel("LabelEncoder", since=2, domain=DOMAIN)
def label_encoder(
    x: Array,
    *,
    keys_floats: Array | None = None,
    keys_int64s: Array | None = None,
    keys_strings: Array | None = None,
    keys_tensor: Array | None = None,
    values_floats: Array | None = None,
    values_int64s: Array | None = None,
    values_strings: Array | None = None,
    values_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
) -> Array:
    values_floats = None if values_floats is None else values_floats.astype(np.float32)
    keys = _only("keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = _only("values", values_floats, values_int64s, values_strings, values_tensor)
    if (keys.dtype == object) != (x.dtype == object) or keys.shape != values.shape:
        raise ValueError("there must be one value for each key, and keys of the input's type")
    default = {"f": default_float, "O": default_string}.get(values.dtype.kind, default_int64)
    return _look_up(
        x, keys.tolist(), values, default if default_tensor is None else default_tensor.item()
    )


def _only(role: str, *lists: Array | None) -> Array:
    given = [each for each in lists if each is not None]
    if len(given) != 1:
        raise ValueError(f"exactly one attribute must give the {role}")
    return given[0]


@kernel("CategoryMapper", domain=DOMAIN)
def category_mapper(
    x: Array,
    *,
    cats_strings: Array,
    cats_int64s: Array,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Array:
    if x.dtype == object:
        return _look_up(x, cats_strings, cats_int64s, default_int64)
    return _look_up(x, cats_int64s.tolist(), cats_strings, default_string)


@kernel("LabelEncoder", domain=DOMAIN)
def label_encoder_1(
    x: Array, *, classes_strings: Array, default_int64: int = -1, default_string: str = "_Unused"
) -> Array:
    return category_mapper(
        x,
        cats_strings=classes_strings,
        cats_int64s=np.arange(len(classes_strings), dtype=np.int64),
        default_int64=default_int64,
        default_string=default_string,
    )


@kernel("DictVectorizer", domain=DOMAIN)
def dict_vectorizer(
    x: dict[Any, Any],
    *,
    string_vocabulary: Sequence[str] = (),
    int64_vocabulary: Sequence[int] = (),
) -> Array:
    sample = next(iter(x.values()), np.float32(0))  # an empty map does not tell its type
    blank, dtype = ("", object) if isinstance(sample, str) else (0, sample.dtype)
    return np.array([[x.get(key, blank) for key in (*string_vocabulary, *int64_vocabulary)]], dtype)
