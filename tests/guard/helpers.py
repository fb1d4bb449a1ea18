import commcheck
from commcheck._guard.intercept import install


def start_and_meet(**modes):
    commcheck.guard(**modes)
    install._guard.exchange.met.wait()
