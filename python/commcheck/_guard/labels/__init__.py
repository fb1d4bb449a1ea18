"""Names what a call carries."""

from commcheck._guard.labels.finding import Labeller, find_labeller, key_of_group

__all__ = ["Labeller", "find_labeller", "key_of_group"]
