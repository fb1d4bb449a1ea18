"""`skip_ahead.py EVENT doctor ...` runs the command with a clock that jumps to its deadline.

A test can then give a long time-out, which a busy machine does not use up, and not wait for it.
"""

import signal
import sys

from commcheck._base import clock
from commcheck._cli.doctor.deadline import RunDeadline
from commcheck._cli.doctor.import_trials import ImportSearch
from commcheck._cli.doctor.rendezvous.master import Master
from commcheck._cli.main import main

FURTHEST_JUMP = 100  # a later deadline must first be shortened by another rank's

real_now, deadlines, skipped, due = clock.now, [], 0.0, False


def now():
    global skipped
    moment = real_now()
    if due and 0 < deadlines[0].end - moment - skipped <= FURTHEST_JUMP:
        skipped = deadlines[0].end - moment + 1e-6
    return moment + skipped


def jump(*_):
    global due
    due = True


def after(owner, name, action):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (real(*args, **kwargs), action(*args))[0])


clock.now = now
after(RunDeadline, "__init__", lambda deadline, _: deadlines.append(deadline))
match sys.argv[1]:
    case "SIGUSR2":
        signal.signal(signal.SIGUSR2, jump)
    case "first attempt":
        after(Master, "attempt", jump)
    case "working order":
        after(ImportSearch, "__init__", lambda search, *_: setattr(search, "_stall", 1.0))
        after(ImportSearch, "_narrow", lambda _, failure: "working_order" in failure and jump())
sys.exit(main(sys.argv[2:]))
