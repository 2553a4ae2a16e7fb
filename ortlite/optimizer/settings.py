"""What the user chose, as the passes and the planner see it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    optimize: bool = True  # False: the graph as written, on NumPy kernels
    sparse_kernels: bool = True  # False: every zero is multiplied
    threads: int = 1
    device: str = "cpu"  # where nodes run if they can, such as "opencl:0"
