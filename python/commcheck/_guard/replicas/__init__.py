"""Finds replicas of a model that have drifted apart."""

from commcheck._guard.replicas.watch import ReplicaWatch, follow_optimizers

__all__ = ["ReplicaWatch", "follow_optimizers"]
