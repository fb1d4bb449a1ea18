"""Who is in a group, and which of them share memory."""

from collections.abc import Sequence


class Membership:
    """It never changes. A *rank* is a global rank; a *group rank* is a position in `ranks`."""

    def __init__(
        self, key: str, ranks: Sequence[int], group_rank: int, hosts: Sequence[list[int]] = ()
    ) -> None:
        self.key = key  # names the group in the store
        self.ranks = list(ranks)
        self.size = len(ranks)
        self.group_rank = group_rank
        self.rank = ranks[group_rank]
        self.group_ranks = {rank: index for index, rank in enumerate(ranks)}
        self.hosts = list(hosts)  # the group ranks that share memory; none before the bootstrap
        self.local = next((each for each in hosts if group_rank in each), [])
        self.local_ranks = [ranks[index] for index in self.local]

    def on_hosts(self, hosts: Sequence[list[int]]) -> "Membership":
        return Membership(self.key, self.ranks, self.group_rank, hosts)
