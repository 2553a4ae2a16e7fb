"""The short-time Fourier transform, which speech models have inside their vocoders."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.common import result_shape, scalar, widened
from ortlite.kernels.registry import kernel


@kernel("STFT", since=17)
@widened
def stft(
    signal: Array,
    frame_step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int = 1,
) -> Array:
    """PyTorch exports a real signal without its last axis, and ONNX Runtime accepts that."""
    parts = signal[..., None] if signal.ndim == 2 else signal
    if parts.ndim != 3 or parts.shape[2] not in (1, 2):
        raise ValueError("the signal must be [batch, length, 1], or [batch, length, 2] if complex")
    if onesided and parts.shape[2] == 2:
        raise ValueError("a complex signal has no one-sided transform; set onesided to 0")
    step, length = (
        scalar(frame_step, "frame_step"),
        parts.shape[1] if window is None else window.size,
    )
    if frame_length is not None:
        length = scalar(frame_length, "frame_length")
    if window is not None and window.shape != (length,):
        raise ValueError(f"the window must be a vector as long as a frame, which is {length}")
    if step < 1 or not 1 <= length <= parts.shape[1]:
        raise ValueError(f"frames of {length} at steps of {step} do not fit the signal")

    samples = parts[..., 0] if parts.shape[2] == 1 else parts[..., 0] + 1j * parts[..., 1]
    frames = sliding_window_view(samples, length, axis=1)[:, ::step]
    result_shape((*frames.shape, 2), signal.dtype)
    spectrum = (np.fft.rfft if onesided else np.fft.fft)(
        frames if window is None else frames * window
    )
    return np.stack([spectrum.real, spectrum.imag], axis=-1).astype(signal.dtype, copy=False)
