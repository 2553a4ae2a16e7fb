"""Score a data set on a Dask cluster, with one InferenceSession in each worker.

    pip install distributed
    python examples/dask_scoring.py model.onnx rows.npy scores.npy

The model has one input, whose first axis is the batch; its first output is kept. Without
--scheduler, the workers are processes on this machine.
"""

import argparse
import contextlib
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster, WorkerPlugin, get_worker

import ortlite


class Scorer(WorkerPlugin):
    """Dask sends this to every worker once, also to those that join or restart later."""

    name = "ortlite-scorer"

    def __init__(self, model: bytes) -> None:
        self.model = model

    def setup(self, worker) -> None:
        # Each of the worker's own threads runs the one session on a batch.
        options = ortlite.SessionOptions(intra_op_num_threads=1)
        self.session = ortlite.InferenceSession(self.model, options)


def score_batch(batch: np.ndarray) -> np.ndarray:
    session = get_worker().plugins[Scorer.name].session
    return session.run(None, {session.get_inputs()[0].name: batch})[0]


def score(client: Client, model: Path, rows: np.ndarray, batch_size: int) -> np.ndarray:
    client.register_plugin(Scorer(model.read_bytes()))
    batches = np.split(rows, range(batch_size, len(rows), batch_size))
    return np.concatenate(client.gather(client.map(score_batch, batches)))


def local_cluster(workers: int) -> LocalCluster:
    """Processes that listen on the loopback interface only, with no dashboard."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",  # The scheduler opens this port in any case.
        scheduler_kwargs={"dashboard": False},
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="an .onnx file without external data")
    parser.add_argument("rows", type=Path, help="the data set, as a .npy file")
    parser.add_argument("scores", type=Path, help="the .npy file to write")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--workers", type=int, default=2, help="of the local cluster")
    parser.add_argument("--scheduler", help="the address of a running cluster")
    arguments = parser.parse_args()

    rows = np.load(arguments.rows)
    with contextlib.ExitStack() as stack:
        cluster = arguments.scheduler or stack.enter_context(local_cluster(arguments.workers))
        client = stack.enter_context(Client(cluster))
        np.save(arguments.scores, score(client, arguments.model, rows, arguments.batch_size))
        print(f"Scored {len(rows):,} rows on {len(client.nthreads())} workers.")


if __name__ == "__main__":
    main()
