"""compress: from a model and samples to a pruned or quantised file, and the evidence for it."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from ortlite.compress.allocation import MOST_ZEROS
from ortlite.compress.attempts import Attempts
from ortlite.compress.extras import import_extra
from ortlite.compress.int8.products import integer_layers
from ortlite.compress.judge import Judge, open_session
from ortlite.compress.network import Network, Weights, read_network
from ortlite.compress.report import Report
from ortlite.compress.samples import Data, Samples, collect
from ortlite.compress.storing import check_output, model_with
from ortlite.compress.tokens import sequences
from ortlite.compress.trials import Budget, Metric, Trials
from ortlite.framework.status import invalid_argument
from ortlite.graph.file import Source
from ortlite.graph.load import load_model
from ortlite.tools.atomic import check_destination
from ortlite.tools.decoder import IDS, Decoder, find_decoder
from ortlite.tools.model_file import write_model
from ortlite.tools.progress import Progress, silent

if TYPE_CHECKING:
    from ortlite.compress.recovery.training import Recovery

FEWEST_SAMPLES = 64
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.25, 1000
_HELD_OUT_TOKENS = 8192


def compress(
    source: Source,
    destination: str | os.PathLike[str],
    data: Data,
    *,
    zeros: float | None = None,
    int8: bool | None = None,
    budget: float | None = None,
    metric: Metric | None = None,
    outputs: str | None = None,
    recover: bool = False,
    epochs: float | None = None,
    exclude: Iterable[str] = (),
    seed: int = 0,
    external_data: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Prune and quantise a model so that it keeps its results on inputs like `data`.

    Without `zeros`, this writes the fastest model found within the budget. If there is none,
    nothing is written, and the report's `written` is False.

    Args:
        source: The path of an ONNX file, its bytes, or a ModelProto. It is not changed.
        destination: The file to write, atomically.
        data: Unlabelled inputs: an iterable of feeds, or ONNX Runtime's CalibrationDataReader.
            A decoder's feeds need only `input_ids`.
        zeros: The share of all prunable weights to make zero, whatever that loses.
        int8: Whether MatMul and Gemm run in 8-bit integers. By default a search tries that, and
            `zeros` does not. Without `zeros`, `budget` or `recover`, True prunes nothing.
        budget: The greatest loss allowed on any output. The default depends on its kind.
        metric: Scores a session; higher is better. `budget` is then how far the score may fall.
        outputs: What the float outputs are: "classes", "embeddings" or "values".
        recover: After the fit, train the pruned model to imitate the original. Needs PyTorch.
        epochs: How many times recovery goes through the samples.
        exclude: Names or shell patterns of weights, or of the products that use them, to leave be.
        seed: Decides which samples are held out, and their order.
        external_data: Put the tensors' data in a second file, beside `destination`.
        progress: Is called with what is being done, and the share of it that is finished.
    """
    _check_options(zeros, budget, metric, recover, epochs, seed)
    if int8 not in (None, False, True):
        raise invalid_argument(f"int8 is {int8!r}; give True, False or None")
    path, report = check_destination(destination), progress or silent
    report("reading", 0)
    check_output(source, path)
    opened = functools.cache(lambda: open_session(source))
    decoder = find_decoder(load_model(source).graph, opened)
    network = read_network(source, exclude, decoder)
    _check_layers(network, zeros)
    is_wanted = zeros is None if int8 is None else int8
    roundable, unsuited = integer_layers(source, network) if is_wanted else ([], {})
    if int8 and not roundable:
        raise invalid_argument(f"there is nothing to quantise{_reasons(unsuited)}")
    recovery = _recovery(network) if recover else None
    original, data = opened(), sequences(data, decoder) if decoder else data
    samples = collect(data, [original], FEWEST_SAMPLES, whole=bool(decoder))
    samples = samples.shuffled(np.random.default_rng(seed))
    held_out = _count_held_out(samples, decoder)
    judge = Judge(original, network.graph, samples[:held_out], outputs, decoder)
    samples = samples[held_out:]
    trials = Trials(source, network, judge, Budget(budget, metric, original), held_out)
    if recovery:
        recovery.rehearse(samples[:2].batches()[0])

    def train(weights: Weights, doing: Callable[[float], None]) -> Weights:
        assert recovery is not None
        return recovery(weights, samples, judge.kinds, epochs, seed, doing)

    attempts = Attempts(network, samples, judge, trials, train if recovery else None, seed, report)
    if zeros is not None:
        attempts.with_share(zeros, roundable)
    elif int8 and budget is None and not recover:
        attempts.unpruned(roundable, keep=True)
    else:
        attempts.search(roundable, must_round=bool(int8))
    left = {}
    if trials.kept is not None:
        report("writing", 0)
        write_model(model_with(source, network, trials.kept), path, external_data=external_data)
    if int8 or (trials.kept and trials.kept.integers):
        rounded = trials.kept.integers if trials.kept else attempts.rounded
        harmed = [each.view.stored for each in roundable if each.view.stored not in rounded]
        left = unsuited | dict.fromkeys(harmed, "int8 would change its results too much")
    return dataclasses.replace(trials.report(), left_in_float32=left)


def _count_held_out(samples: Samples, decoder: Decoder | None) -> int:
    most = _MOST_HELD_OUT
    if decoder:  # Each of its tokens is a prediction to judge.
        length = np.mean([feeds[IDS].size for feeds in samples.feeds])
        most = min(most, math.ceil(_HELD_OUT_TOKENS / length))
    return min(round(_HELD_OUT_SHARE * len(samples)), most)


def _recovery(network: Network) -> Recovery:
    import_extra("torch", "recover", "recovery")
    from ortlite.compress.recovery.training import Recovery

    return Recovery(network)


def _check_options(
    zeros: object, budget: object, metric: object, recover: bool, epochs: object, seed: object
) -> None:
    def is_within(value: object, most: float) -> bool:
        return value is None or (isinstance(value, numbers.Real) and 0 < float(value) <= most)

    if not is_within(zeros, MOST_ZEROS):
        raise invalid_argument(
            f"zeros is {zeros!r}; give a share above 0 and up to {MOST_ZEROS}, such as 0.8"
        )
    if not is_within(budget, math.inf if metric else 0.5):
        raise invalid_argument(
            f"budget is {budget!r}; give a share above 0 and up to 0.5, such as 0.01 for one point"
        )
    if zeros is not None and budget is not None and metric is None:
        raise invalid_argument("give zeros or a budget, not both: the budget chooses the zeros")
    if metric is not None and (not callable(metric) or budget is None):
        raise invalid_argument("metric must be a function, and budget say how far it may fall")
    if not is_within(epochs, 1e4) or (epochs is not None and not recover):
        raise invalid_argument(f"epochs is {epochs!r}; it must be positive, and needs recover")
    if not isinstance(seed, numbers.Integral) or int(seed) < 0:
        raise invalid_argument(f"seed is {seed!r}; give a whole number from 0")


def _reasons(weights: dict[str, str]) -> str:
    return "".join(f"; {name!r}: {why}" for name, why in list(weights.items())[:3])


def _check_layers(network: Network, zeros: float | None) -> None:
    if not network.layers:
        reasons = _reasons(network.left)
        raise invalid_argument(
            f"there is nothing to prune: no float32 MatMul, Gemm or Conv has a free weight{reasons}"
        )
    present = sum(np.count_nonzero(layer.weight == 0) for layer in network.layers)
    share = present / sum(layer.weight.size for layer in network.layers)
    if zeros is not None and share >= zeros:
        raise invalid_argument(f"its weights have {share:.1%} zeros already; ask for more")
