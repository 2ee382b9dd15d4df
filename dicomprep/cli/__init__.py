"""The command line. Commands import what they need when they run, so that `--help` answers at once."""

import signal
import sys


def main() -> None:
    """The program. For an ingest, another CPU loads the workers' libraries while this process loads its own."""
    from dicomprep import interrupts

    is_ingest = sys.argv[1:2] == ["ingest"]
    try:
        if is_ingest:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop is as tidy as Ctrl-C
        with interrupts.remembering():
            if is_ingest:
                from dicomprep.pipeline import forkserver

                forkserver.start_ahead()
            from dicomprep.cli import program

            interrupts.check()
            program.run()
    except KeyboardInterrupt:
        sys.exit(130)
