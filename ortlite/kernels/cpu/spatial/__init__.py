"""Generated kernels on (batch, channels, *spatial): convolution, pooling and the like."""
