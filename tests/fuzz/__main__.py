"""The full fuzzing run: `python -m tests.fuzz`. A case's number is its seed."""

import argparse
import sys
from collections import Counter

from tests.fuzz.campaign import fuzz
from tests.fuzz.seeds import onnx_seeds, own_seeds

TARGETS = {"models": own_seeds, "operators": onnx_seeds, "identifiers": lambda: None}

parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
parser.add_argument("target", nargs="?", choices=TARGETS, default="models")
parser.add_argument("--start", type=int, default=0, help="the first case")
parser.add_argument("--count", type=int, default=10_000)
arguments = parser.parse_args()

outcomes = Counter()
numbers = range(arguments.start, arguments.start + arguments.count)
for number, outcome in fuzz(numbers, TARGETS[arguments.target]()):
    outcomes[outcome.partition(":")[0]] += 1
    if outcome.startswith("finding"):
        print(f"case {number}: {outcome}", flush=True)
findings = outcomes.pop("finding", 0)
print(*(f"{count} {outcome}," for outcome, count in outcomes.most_common()), findings, "findings")
sys.exit(findings > 0)
