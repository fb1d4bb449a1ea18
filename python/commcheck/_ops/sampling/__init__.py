"""Which samples each rank was dealt, and whether together they are the data set."""

from commcheck._ops.sampling.coverage import ShardingError, order_of
from commcheck._ops.sampling.loaders import shard_of

__all__ = ["ShardingError", "order_of", "shard_of"]
