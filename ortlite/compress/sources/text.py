"""Samples as lines of text, for a model with the usual inputs of a transformer."""

import warnings
from collections.abc import Iterator
from itertools import compress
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
from ortlite.framework.status import invalid_argument, not_implemented
from ortlite.graph.ir import Graph
from ortlite.tools.decoder import IDS

_LONGEST = 512  # tokens, unless the tokenizer or the model has a limit
# For each input, the field of the tokenizer's result.
_FIELDS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "input_mask": "attention_mask",
    "token_type_ids": "type_ids",
    "segment_ids": "type_ids",
    "position_ids": "positions",
}
_SPARE_ROWS = 512  # Tables are often rounded up to a convenient size.
_MOST_UNKNOWN = 0.2  # of the tokens
_COVERAGE_LINES = 200
_MOST_CHARACTERS = 200_000_000
_PASSAGE = 256  # tokens, unless the tokenizer has a lower limit
_MOST_RUNNING_CHARACTERS, _COVERAGE_CHARACTERS = 4_000_000, 20_000
_NOT_PLAIN = (".csv", ".json", ".jsonl", ".tsv")


def text_feeds(path: Path, tokenizer_path: Path, graph: Graph, seed: int) -> Iterator[Feeds]:
    """A feed for each line that is not blank, or for as many as a fixed batch takes."""
    inputs = required_inputs(graph)
    fields = _fields(graph)
    ids = next(name for name in fields if fields[name] == "ids")
    tokenizer = _load_tokenizer(tokenizer_path)
    _check_vocabulary(tokenizer, tokenizer_path, graph, ids)
    size, length = fixed_size(inputs[ids], 0) or 1, fixed_size(inputs[ids], -1)
    tokenizer.enable_truncation(length or (tokenizer.truncation or {}).get("max_length", _LONGEST))
    padding = (tokenizer.padding or {}) | {"length": length, "pad_to_multiple_of": None}
    tokenizer.enable_padding(**padding)
    numbers = _line_numbers(path)
    lines = list(numbers)
    _check_coverage(tokenizer, tokenizer_path, lines[:: len(lines) // _COVERAGE_LINES + 1])
    for group in shuffled_groups(lines, size, seed):
        encodings = tokenizer.encode_batch(group)
        feeds = {
            name: np.array([_field(each, field) for each in encodings], inputs[name].dtype)
            for name, field in fields.items()
        }
        yield LocatedFeeds(feeds, f"line {one_of([numbers[line] for line in group])} of {path}")


def passage_feeds(
    path: Path, tokenizer_path: Path, graph: Graph, seed: int, fewest: int
) -> Iterator[Feeds]:
    """For a decoder: the text as it runs, cut into passages of one length, in a seeded order."""
    tokenizer = _load_tokenizer(tokenizer_path)
    _check_vocabulary(tokenizer, tokenizer_path, graph, IDS)
    length = min((tokenizer.truncation or {}).get("max_length", _PASSAGE), _PASSAGE)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    text = _read(path, _MOST_RUNNING_CHARACTERS)
    _check_coverage(tokenizer, tokenizer_path, [text[:_COVERAGE_CHARACTERS]])
    whole = tokenizer.encode(text)
    added = np.array(whole.special_tokens_mask, bool)
    ids = np.array(whole.ids, np.int64)
    # Each passage begins as the tokenizer begins a text.
    opening, ids = ids[: np.argmin(added) if len(ids) else 0], ids[~added]
    step = length - len(opening)
    if len(ids) < fewest * step:
        raise invalid_argument(
            f"{path} has {len(ids):,} tokens, but a decoder needs {fewest * step:,} or more"
        )
    for (start,) in shuffled_groups(range(0, len(ids) - step + 1, step), 1, seed):
        feeds = {IDS: np.concat([opening, ids[start : start + step]])[None]}
        yield LocatedFeeds(feeds, f"the {length} tokens from number {start + 1:,} of {path}")


def _read(path: Path, most: int) -> str:
    if path.suffix.lower() in _NOT_PLAIN:
        raise invalid_argument(
            f"{path}: its quotes, keys and other columns would be taken for text; "
            "save the sentences alone, one a line, as .txt"
        )
    with reading(path), path.open(encoding="utf-8-sig") as stream:
        text = stream.read(most)
        if stream.read(1):
            warnings.warn(
                f"only the first {len(text):,} characters of {path} are read", stacklevel=1
            )
    return text


def _line_numbers(path: Path) -> dict[str, int]:
    """The distinct lines that are not blank, and where each first is."""
    numbers: dict[str, int] = {}
    for number, line in enumerate(_read(path, _MOST_CHARACTERS).split("\n"), 1):
        numbers.setdefault(line.strip(), number)
    numbers.pop("", None)
    return numbers


def _fields(graph: Graph) -> dict[str, str]:
    inputs = required_inputs(graph)
    fields = {name: _FIELDS.get(name.lower().partition(":")[0], "") for name in inputs}
    if len(inputs) == 1 and all(x.dtype in (np.int32, np.int64) for x in inputs.values()):
        return dict.fromkeys(inputs, "ids")
    if "ids" not in fields.values() or "" in fields.values():
        raise invalid_argument(
            f"text gives {', '.join(_FIELDS)}, but the model takes {', '.join(map(repr, inputs))}; "
            "prepare its inputs yourself, and use --data"
        )
    return fields


def _field(encoding: Any, field: str) -> Any:
    if field == "positions":
        return np.maximum(np.cumsum(encoding.attention_mask) - 1, 0)
    return getattr(encoding, field)


def _load_tokenizer(path: Path) -> Any:
    tokenizers = import_extra("tokenizers", "text", "reading text")
    if not tokenizers.__version__.startswith("0."):
        raise not_implemented(
            f"reading text needs a tokenizers before 1.0, not {tokenizers.__version__}; "
            'run pip install "ortlite[text]"'
        )
    with reading(path):
        content = path.read_text("utf-8-sig")
    try:
        return tokenizers.Tokenizer.from_str(content)
    except Exception as error:  # noqa: BLE001 - the library raises nothing narrower
        raise invalid_argument(f"{path} is not a tokenizer.json: {error}") from None


def _check_vocabulary(tokenizer: Any, path: Path, graph: Graph, ids: str) -> None:
    """The table that the tokens index must have a row for each, and not many more."""
    carriers = {ids}
    tokens = max(tokenizer.get_vocab().values(), default=0) + 1
    branches = [branch for node in graph.nodes for branch in node.subgraphs()]
    for node in (node for each in (graph, *branches) for node in each.nodes):
        if node.op_type in ("Cast", "Identity", "Reshape") and node.inputs[0] in carriers:
            carriers.update(node.outputs)
        table = {"Gather": 0, "EmbedLayerNormalization": 2}.get(node.op_type)
        if table is None or carriers.isdisjoint(node.inputs) or node.attributes.get("axis"):
            continue
        rows = graph.constants.get(node.inputs[table])
        if rows is not None and rows.ndim == 2 and not 0 <= rows.shape[0] - tokens <= _SPARE_ROWS:
            raise invalid_argument(
                f"{path} has {tokens:,} tokens, but the model's table has {rows.shape[0]:,}; "
                "use the tokenizer that came with the model"
            )


def _check_coverage(tokenizer: Any, path: Path, lines: list[str]) -> None:
    unknown = getattr(tokenizer.model, "unk_token", None)
    encodings = tokenizer.encode_batch(lines, add_special_tokens=False)
    tokens = [token for each in encodings for token in compress(each.tokens, each.attention_mask)]
    if tokens and (share := tokens.count(unknown) / len(tokens)) > _MOST_UNKNOWN:
        raise invalid_argument(
            f"{path} does not know {share:.0%} of the text's tokens; is it for this language?"
        )
