"""Adapters for transformers' Trainer and for Lightning. Each imports its framework, so import the one you use."""

from .batches import weighted_loss

__all__ = ["weighted_loss"]
