"""Which rank this process is, and where its store is."""

import socket
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Placement:
    launcher: str
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    address: str
    port: int
    agent_hosts_store: bool = False
    listener: socket.socket | None = None
    """Already bound to the address and port, for rank 0's store."""
    first_on_master: bool | None = None
    """If not None, the first process at `address` hosts the store, whatever its rank."""
    offset: int = 0
    """Among the ranks of one launched process."""

    @property
    def hosts_store(self) -> bool:
        if self.first_on_master is not None:
            return self.first_on_master and self.offset == 0
        return self.rank == 0 and not self.agent_hosts_store

    def split(self, ways: int) -> list["Placement"]:
        """The ranks that this process stands for when it drives several GPUs."""
        return [
            replace(
                self,
                rank=self.rank * ways + index,
                size=self.size * ways,
                local_rank=None if self.local_rank is None else self.local_rank * ways + index,
                local_size=(self.local_size or 1) * ways,
                offset=index,
            )
            for index in range(ways)
        ]
