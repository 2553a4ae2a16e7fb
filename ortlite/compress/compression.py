"""compress: from a model and samples to a pruned file, and the evidence for it."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ortlite.compress.agreement import DEFAULT_BUDGETS, Agreement
from ortlite.compress.allocation import MOST_ZEROS, Allocator
from ortlite.compress.calibration import original_stages
from ortlite.compress.cost import other_cost
from ortlite.compress.extras import import_extra
from ortlite.compress.fit import fit, samples_wanted
from ortlite.compress.judge import Judge, open_session, weight_bytes
from ortlite.compress.network import Network, Weights, read_network
from ortlite.compress.report import Report, Trial
from ortlite.compress.samples import Data, collect
from ortlite.compress.search import search
from ortlite.compress.sensitivity import count_rows, profile
from ortlite.compress.storing import model_with
from ortlite.framework.arrays import Array
from ortlite.framework.status import invalid_argument
from ortlite.graph.file import Source
from ortlite.runtime.session import InferenceSession
from ortlite.tools.atomic import check_destination
from ortlite.tools.model_file import write_model
from ortlite.tools.progress import Progress, silent

if TYPE_CHECKING:
    from ortlite.compress.recovery.training import Recovery

Metric: TypeAlias = Callable[[InferenceSession], float]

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
    path, report = _check_distinct(source, destination), progress or silent
    report("reading", 0)
    network = read_network(source, exclude)
    _check_layers(network, zeros)
    recovery = _recovery(network) if recover else None
    original = open_session(source)
    samples = collect(data, [original], FEWEST_SAMPLES).shuffled(np.random.default_rng(seed))
    held_out = min(round(_HELD_OUT_SHARE * len(samples)), _MOST_HELD_OUT)
    judge = Judge(original, network.graph, samples[:held_out], outputs)
    samples = samples[held_out:]
    trials = _Trials(source, network, judge, _Budget(budget, metric, original), held_out)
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


class _Budget:
    def __init__(self, limit: float | None, metric: Metric | None, original: InferenceSession):
        self._limit, self._metric = limit, metric
        self._score = float(metric(original)) if metric else 0.0
        if not math.isfinite(self._score):
            raise invalid_argument(f"the metric gives {self._score} for the original model")

    def worst(
        self, session: InferenceSession, agreements: Sequence[Agreement]
    ) -> tuple[float, float, float]:
        """The share of the budget that is used, the loss, and the budget.

        A loss counts with its standard error, so that few samples lead to a cautious choice.
        """
        if self._metric and self._limit:
            loss = self._score - float(self._metric(session))
            loss = math.inf if math.isnan(loss) else loss
            return loss / self._limit, loss, self._limit
        limits = [self._limit or DEFAULT_BUDGETS[each.kind] for each in agreements]
        return max(
            ((each.loss + each.loss_error) / limit, each.loss, limit)
            for each, limit in zip(agreements, limits, strict=True)
        )


class _Trials:
    """Judges each try as the model that would be written, and keeps the latest that will do."""

    def __init__(
        self, source: Source, network: Network, judge: Judge, budget: _Budget, samples: int
    ) -> None:
        self._source, self._network, self._judge, self._budget = source, network, judge, budget
        self._size = weight_bytes(source)
        self._report = Report(samples, [], (1.0, 1.0), (self._size, self._size))
        self._trials: list[Trial] = []
        self.kept: Weights | None = None

    def add(self, weights: Weights, progress: Callable[[float], None], *, keep: bool) -> float:
        """The share of the budget that these weights use."""
        model = model_with(self._source, self._network, weights)
        session, size = open_session(model), weight_bytes(model)
        del model
        agreements = self._judge.agreements(session, progress)
        used, loss, budget = self._budget.worst(session, agreements)
        layers = {each.name: weights.get(each.name, each.weight) for each in self._network.layers}
        shares = {name: float(np.mean(weight == 0)) for name, weight in layers.items()}
        zeros = float(np.average([*shares.values()], weights=[x.size for x in layers.values()]))
        stored = {self._network.views[name].stored: share for name, share in shares.items()}
        report = dataclasses.replace(
            self._report,
            agreements=agreements,
            seconds=self._judge.seconds(session),
            weight_bytes=(self._size, size),
            zeros=zeros,
            layers=stored,
        )
        self._trials.append(Trial(zeros, loss, budget, used <= 1, report.speedup))
        if keep or used <= 1:
            self.kept = weights
        if self.kept is weights or self.kept is None:
            self._report = report
        return used

    def report(self) -> Report:
        """Of the weights that were kept, or else of the mildest try."""
        written, left = self.kept is not None, self._network.left
        return dataclasses.replace(
            self._report, written=written, left_alone=left, trials=self._trials
        )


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


def _check_distinct(source: Source, destination: str | os.PathLike[str]) -> Path:
    path = check_destination(destination)
    original = Path(source) if isinstance(source, str | os.PathLike) else None
    if original and original.exists() and path.exists() and path.samefile(original):
        raise invalid_argument(
            f"cannot write {path}: it is the original, and pruning cannot be undone"
        )
    if not os.access(path.parent, os.W_OK):
        raise invalid_argument(f"cannot write {path}: its folder is read-only")
    return path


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
