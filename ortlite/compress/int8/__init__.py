"""Products in 8-bit integers: a scale for each channel of a weight, and for each token."""
