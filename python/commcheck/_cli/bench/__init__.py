"""commcheck-bench: `launch` runs `measure` on each rank, and rank 0 hands results to `report`.

The modules here are what those share. Nothing imports torch until the options are known to be good.
"""

import signal
import sys

from commcheck._cli.bench.findings import Abort
from commcheck._cli.bench.options import parse_options
from commcheck._cli.command_line import escape_unencodable_output


def main(argv: list[str]) -> int:
    options = parse_options(argv)
    escape_unencodable_output()
    try:
        from commcheck._cli.bench.launch.processes import launch

        return launch(options)
    except Abort as abort:
        print(f"commcheck-bench: error: {abort}", file=sys.stderr)
        return abort.finding.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
