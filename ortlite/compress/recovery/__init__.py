"""Recovery: the pruned model learns to imitate the original. Only this package uses PyTorch."""
