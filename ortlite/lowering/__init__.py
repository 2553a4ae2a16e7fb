"""From a fused graph to what a back end runs."""
