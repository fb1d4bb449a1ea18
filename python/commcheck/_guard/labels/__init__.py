"""Names what a call carries."""

from commcheck._guard.labels.finding import Labeller, find_labeller

__all__ = ["Labeller", "find_labeller"]
