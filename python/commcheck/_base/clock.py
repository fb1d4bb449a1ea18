"""The clock of every deadline: monotonic, less the time in which this process was suspended."""

from commcheck._native.host import running_time as now

__all__ = ["now"]
