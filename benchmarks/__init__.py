"""ortlite's benchmarks. Run them with `python -m benchmarks`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["DO_NOT_TRACK"] = "1"
