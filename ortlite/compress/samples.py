"""The user's samples: checked, without repeats, and in batches of one shape."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.status import Error, invalid_argument
from ortlite.runtime.session import InferenceSession
from ortlite.tools.bench.agreement import relative_error

Feeds: TypeAlias = dict[str, Array]

MOST_SAMPLES = 100_000
MOST_BYTES = 1 << 30
_BATCH_SAMPLES = 32
_BATCH_ELEMENTS = 1 << 19
_BATCH_TOKENS = 2048  # An integer stands for a whole vector of activations.
_MOST_INFINITE_RUNS = 64  # If that many samples with -inf do no harm, it is meant.
_REPEATS_IN_A_ROW = 10_000  # after which a source is taken to go round for ever


class DataReader(Protocol):
    """ONNX Runtime's CalibrationDataReader."""

    def get_next(self) -> Mapping[str, Any] | None: ...


Data: TypeAlias = Iterable[Mapping[str, Any]] | DataReader


class LocatedFeeds(Feeds):
    """A feed from a file. `place` is where the user finds it, whatever order it is read in."""

    def __init__(self, feeds: Feeds, place: str) -> None:
        super().__init__(feeds)
        self.place = place


@dataclass(frozen=True)
class Batch:
    feeds: Feeds
    size: int

    @functools.cached_property
    def _mask(self) -> Array | None:
        """The input that tells tokens from padding, if one does."""
        for name, value in self.feeds.items():
            if "mask" in name.lower() and _could_mark_padding(value):
                marks_padding = "padding" in name.lower()  # as in PyTorch's key_padding_mask
                return np.asarray(value == 0 if marks_padding else value != 0)
        return None

    def real_positions(self, shape: Shape) -> Array:
        """Which positions of a value are not padding. `shape` is the value's, less its features."""
        if (mask := self._mask) is not None:
            if shape in (mask.shape, (mask.size,)):
                return mask.reshape(shape)
            if shape == mask.T.shape:
                return mask.T
        return np.ones(shape, bool)


@dataclass(frozen=True)
class Samples:
    """Each sample is a feed. `stack` tells whether the model gives the same for several at once."""

    feeds: list[Feeds]
    stack: bool

    def __len__(self) -> int:
        return len(self.feeds)

    def __getitem__(self, part: slice) -> Samples:
        return Samples(self.feeds[part], self.stack)

    def shuffled(self, random: np.random.Generator) -> Samples:
        return Samples([self.feeds[index] for index in random.permutation(len(self))], self.stack)

    def batches(self) -> list[Batch]:
        """Only samples of one shape go together, so nothing is padded."""
        if not self.stack:
            return [Batch(feeds, 1) for feeds in self.feeds]
        groups: list[list[Feeds]] = []
        filling: defaultdict[tuple[Any, ...], list[Feeds]] = defaultdict(list)
        for feeds in self.feeds:
            shapes = _shapes(feeds)
            if not filling[shapes]:
                groups.append(filling[shapes])
            filling[shapes].append(feeds)
            if len(filling[shapes]) >= _batch_size(feeds):
                del filling[shapes]
        return [Batch(_stacked(group), len(group)) for group in groups]


def collect(
    data: Data, sessions: Sequence[InferenceSession], fewest: int, *, whole: bool = False
) -> Samples:
    """Read and check the samples.

    Each row of a feed is one, if the model keeps rows apart, and unless `whole` says otherwise.
    """
    feeds = (_checked(each, number, sessions[0]) for number, each in enumerate(iterate(data), 1))
    first = list(itertools.islice(feeds, 1))
    has_rows = bool(first) and not whole and _stacks(first[0], sessions[0])
    # A quantised copy may take one scale for all that it is given, and must then get rows singly.
    stack = has_rows and all(_stacks(first[0], session) for session in sessions[1:])
    samples: dict[bytes, Feeds] = {}
    check = _Checker(sessions)
    size = repeats = 0
    pieces = (
        (sample, feed.place)
        for feed in itertools.chain(first, feeds)
        for sample in (_rows(feed) if has_rows else [feed])
    )
    for number, (sample, place) in enumerate(pieces, 1):
        if len(samples) == MOST_SAMPLES or (size > MOST_BYTES and len(samples) >= fewest):
            warnings.warn(f"only {len(samples):,} of the samples are used", stacklevel=3)
            break
        repeats = repeats + 1 if (key := _digest(sample)) in samples else 0
        if repeats > _REPEATS_IN_A_ROW:
            break
        if not repeats:
            check(sample, place or f"sample {number}")
            samples[key] = {name: value.copy() for name, value in sample.items()}
            size += sum(value.nbytes for value in sample.values())
    if len(samples) < fewest:
        hint = (
            ""
            if has_rows or whole or not first
            else " (for this model, a whole feed is one sample)"
        )
        raise invalid_argument(
            f"too few samples: {len(samples)} distinct{hint}, but {fewest} or more are needed"
        )
    return Samples(list(samples.values()), stack)


def iterate(data: Data) -> Iterator[Mapping[str, Any]]:
    if hasattr(data, "get_next"):
        return iter(data.get_next, None)
    if isinstance(data, Mapping):
        return iter([data])
    if isinstance(data, str | bytes | np.ndarray) or not isinstance(data, Iterable):
        raise invalid_argument(
            f"data is a {type(data).__name__}; pass an iterable of feeds, which are dicts from "
            "input names to arrays, or a CalibrationDataReader"
        )
    return iter(data)


def _checked(feeds: object, number: int, session: InferenceSession) -> LocatedFeeds:
    if not isinstance(feeds, Mapping):
        raise invalid_argument(
            f"feed {number} is a {type(feeds).__name__}, not a dict from input names to arrays"
        )
    required = [each.name for each in session.get_inputs()]
    known = required + [each.name for each in session.get_overridable_initializers()]
    if not set(required) <= feeds.keys() <= set(known):
        given, wanted = (", ".join(map(repr, names)) or "nothing" for names in (feeds, required))
        raise invalid_argument(f"feed {number} has {given}, but the model takes {wanted}")
    arrays = {}
    for name in filter(feeds.__contains__, known):
        if not hasattr(feeds[name], "__array__") or hasattr(feeds[name], "nnz"):
            kind = type(feeds[name]).__name__
            raise invalid_argument(f"in feed {number}, {name!r} is a {kind}; pass a NumPy array")
        arrays[name] = np.asarray(feeds[name])
    return LocatedFeeds(arrays, feeds.place if isinstance(feeds, LocatedFeeds) else "")


class _Checker:
    """Runs the few samples that could fail where all before them ran."""

    def __init__(self, sessions: Sequence[InferenceSession]) -> None:
        self._sessions = sessions
        self._shapes: set[tuple[Any, ...]] = set()
        self._ranges: dict[str, tuple[int, int]] = {}  # of integers, which may index a table
        self._infinite = 0

    def __call__(self, sample: Feeds, place: str) -> None:
        is_new = _shapes(sample) not in self._shapes
        self._shapes.add(_shapes(sample))
        infinite = []
        for name, value in sample.items():
            if value.dtype.kind in "iu" and value.size:
                is_new |= self._widens_range(name, value)
            elif value.dtype.kind == "f" and not np.isfinite(value).all():
                if not (value < math.inf).all():
                    raise invalid_argument(f"in {place}, {name!r} holds NaN or infinity")
                infinite.append(name)
        self._infinite += bool(infinite)
        if is_new or (infinite and self._infinite <= _MOST_INFINITE_RUNS):
            results, *_ = [self._run(index, sample, place) for index in range(len(self._sessions))]
            # An additive mask holds -inf on purpose. Only the results tell it from a mistake.
            if infinite and any(map(_has_nan, results)):
                raise invalid_argument(f"in {place}, {infinite[0]!r} holds -inf, which gives NaN")

    def _widens_range(self, name: str, value: Array) -> bool:
        known, ends = self._ranges.get(name, ()), (int(value.min()), int(value.max()))
        self._ranges[name] = min(*known, *ends), max(*known, *ends)
        return self._ranges[name] != known

    def _run(self, index: int, sample: Feeds, place: str) -> list[Any]:
        try:
            return self._sessions[index].run(None, sample)
        except Error as error:
            model = "the second model" if index else "the model"
            raise Error(error.status.code, f"{model} refuses {place}: {error}") from None


def _has_nan(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and bool(np.isnan(value).any())


def _could_mark_padding(mask: Array) -> bool:
    """Padding is at one end. A mask with holes means something else, such as missing values."""
    if mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
        return False
    return bool((np.count_nonzero(mask[:, 1:] != mask[:, :-1], axis=1) <= 1).all())


def _has_rows(feeds: Feeds, session: InferenceSession) -> bool:
    """Whether all inputs have a first axis of one length, which the model leaves open."""
    is_fixed = any(each.shape and isinstance(each.shape[0], int) for each in session.get_inputs())
    lengths = {value.shape[:1] for value in feeds.values()}
    return not is_fixed and len(lengths) == 1 and lengths.isdisjoint([(), (0,)])


def _stacks(feeds: Feeds, session: InferenceSession) -> bool:
    """Whether the first axis is a batch: two rows together give what each gives alone."""
    if not _has_rows(feeds, session):
        return False
    rows = list(itertools.islice(_rows(feeds), 2))
    if len(rows) == 1:  # A second one that differs, and is as valid.
        rows.append({name: np.flip(value).copy() for name, value in feeds.items()})
    try:
        apart = zip(*(session.run(None, row) for row in rows), strict=True)
        expected = [a + b if isinstance(a, list) else np.concat([a, b]) for a, b in apart]
        return relative_error(session.run(None, _stacked(rows)), expected) < 1e-3
    except (Error, ValueError):
        return False


def _rows(feeds: Feeds) -> Iterator[Feeds]:
    lengths = {name: len(value) if value.ndim else 0 for name, value in feeds.items()}
    if len(set(lengths.values())) > 1:
        raise invalid_argument(f"a feed's inputs differ in their number of samples: {lengths}")
    for row in range(max(lengths.values())):
        yield {name: value[row : row + 1] for name, value in feeds.items()}


def _stacked(samples: Sequence[Feeds]) -> Feeds:
    return {name: np.concat([sample[name] for sample in samples]) for name in samples[0]}


def _shapes(feeds: Feeds) -> tuple[Any, ...]:
    return tuple((name, value.shape, value.dtype) for name, value in feeds.items())


def _batch_size(feeds: Feeds) -> int:
    limits = (
        (_BATCH_ELEMENTS if value.dtype.kind == "f" else _BATCH_TOKENS) // max(value.size, 1)
        for value in feeds.values()
    )
    return min(_BATCH_SAMPLES, *limits)


def _digest(sample: Feeds) -> bytes:
    digest = hashlib.sha256(repr(_shapes(sample)).encode())
    for value in sample.values():
        digest.update(repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes())
    return digest.digest()
