"""Lowering for a device: which nodes run there."""
