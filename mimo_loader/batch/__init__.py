"""Samples -> a rank's tensors."""
