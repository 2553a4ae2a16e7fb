"""Prune a model and keep its accuracy, with nothing but some unlabelled inputs."""

from ortlite.compress.comparison import compare as compare
from ortlite.compress.compression import compress as compress
from ortlite.compress.report import Report as Report
