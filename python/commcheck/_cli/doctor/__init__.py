"""`commcheck doctor`: say why a job cannot start.

Probes (`probes/`) collect facts in child processes, the ranks pool them in the job's store
(`rendezvous/`), and checks (`checks/`) turn facts into findings.

This process never imports torch.
"""

import signal

from commcheck._base import on_main_thread, start_thread
from commcheck._cli.command_line import escape_unencodable_output
from commcheck._cli.doctor.deadline import PRINT_GRACE, RunDeadline
from commcheck._cli.doctor.options import parse_options


def main(argv: list[str]) -> int:
    options = parse_options(argv)
    escape_unencodable_output()
    deadline = RunDeadline(options.timeout)
    from commcheck._cli.doctor.examination import Examination  # `--help` need not wait for this

    signals: list[int] = []
    # A launcher ends the other ranks when one fails, and their findings matter too.
    handlers = {
        number: signal.signal(number, lambda received, _: signals.append(received))
        for number in (signal.SIGINT, signal.SIGTERM)
        if on_main_thread()
    }
    examination = Examination(options, deadline)
    try:
        worker = start_thread(examination.run)
        deadline.wait_for(lambda: signals or not worker.is_alive(), PRINT_GRACE)
        return examination.conclude(signal.Signals(signals[0]).name if signals else None)
    finally:
        examination.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)
