import commcheck
from commcheck._guard import interception


def start_and_meet(**modes):
    commcheck.guard(**modes)
    interception._guard.exchange.met.wait()
