"""compress: from a model and samples to a pruned file, and the evidence for it."""

from __future__ import annotations

import functools
import math
import numbers
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from ortlite.compress.allocation import MOST_ZEROS, Allocator
from ortlite.compress.calibration import original_stages
from ortlite.compress.cost import other_cost
from ortlite.compress.extras import import_extra
from ortlite.compress.fit import fit, samples_wanted
from ortlite.compress.judge import Judge, open_session
from ortlite.compress.network import Network, read_network
from ortlite.compress.report import Report
from ortlite.compress.samples import Data, collect
from ortlite.compress.search import search
from ortlite.compress.sensitivity import count_rows, profile
from ortlite.compress.storing import check_output, model_with
from ortlite.compress.trials import Budget, Metric, Trials
from ortlite.framework.arrays import Array
from ortlite.framework.status import invalid_argument
from ortlite.graph.file import Source
from ortlite.tools.atomic import check_destination
from ortlite.tools.model_file import write_model
from ortlite.tools.progress import Progress, silent

if TYPE_CHECKING:
    from ortlite.compress.recovery.training import Recovery

FEWEST_SAMPLES = 64
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.25, 1000


def compress(
    source: Source,
    destination: str | os.PathLike[str],
    data: Data,
    *,
    zeros: float | None = None,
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
    """Prune a model so that it keeps its results on inputs like `data`, and write it.

    Without `zeros`, this is the fastest model found within the budget. If there is none, nothing
    is written, and the report's `written` is False.

    Args:
        source: The path of an ONNX file, its bytes, or a ModelProto. It is not changed.
        destination: The file to write, atomically.
        data: Unlabelled inputs: an iterable of feeds, or ONNX Runtime's CalibrationDataReader.
        zeros: The share of all prunable weights to make zero, whatever that loses.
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
    path, report = check_destination(destination), progress or silent
    report("reading", 0)
    check_output(source, path)
    network = read_network(source, exclude)
    _check_layers(network, zeros)
    recovery = _recovery(network) if recover else None
    original = open_session(source)
    samples = collect(data, [original], FEWEST_SAMPLES).shuffled(np.random.default_rng(seed))
    held_out = min(round(_HELD_OUT_SHARE * len(samples)), _MOST_HELD_OUT)
    judge = Judge(original, network.graph, samples[:held_out], outputs)
    samples = samples[held_out:]
    trials = Trials(source, network, judge, Budget(budget, metric, original), held_out)
    if recovery:
        recovery.rehearse(samples[:2].batches()[0])

    stages = original_stages(network)
    rows = count_rows(network, stages, samples[:FEWEST_SAMPLES].batches())
    batches = samples[: samples_wanted(network.layers, rows)].batches()
    measuring = functools.partial(report, "measuring the layers")
    profiles = profile(network, stages, batches, rows, judge.kinds, seed, measuring)
    allocator = Allocator(profiles, other_cost(network, samples.feeds[0]))

    def attempt(shares: Array) -> float:
        def doing(activity: str) -> Callable[[float], None]:
            return functools.partial(report, f"{activity} at {allocator.share(shares):.0%} zeros")

        weights = fit(network, stages, list(shares), batches, seed, doing("fitting"))
        if recovery:
            weights = recovery(weights, samples, judge.kinds, epochs, seed, doing("recovering"))
        return trials.add(weights, doing("checking"), keep=zeros is not None)

    if zeros is None:
        search(allocator, attempt)
    else:
        attempt(allocator.for_share(zeros))
    if trials.kept is not None:
        report("writing", 0)
        write_model(model_with(source, network, trials.kept), path, external_data=external_data)
    return trials.report()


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


def _check_layers(network: Network, zeros: float | None) -> None:
    if not network.layers:
        reasons = "".join(f"; {name!r}: {why}" for name, why in list(network.left.items())[:3])
        raise invalid_argument(
            f"there is nothing to prune: no float32 MatMul, Gemm or Conv has a free weight{reasons}"
        )
    present = sum(np.count_nonzero(layer.weight == 0) for layer in network.layers)
    share = present / sum(layer.weight.size for layer in network.layers)
    if zeros is not None and share >= zeros:
        raise invalid_argument(f"its weights have {share:.1%} zeros already; ask for more")
