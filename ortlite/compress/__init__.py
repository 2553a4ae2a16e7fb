"""Prune and quantise a model and keep its accuracy, with nothing but some unlabelled inputs."""

from ortlite.compress.comparison import compare
from ortlite.compress.compression import compress
from ortlite.compress.report import Report

__all__ = ["Report", "compare", "compress"]
