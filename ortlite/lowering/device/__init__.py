"""Lowering for a device: which nodes run there, as which kernels, and in what memory."""
