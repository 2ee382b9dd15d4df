"""The command line. Commands import what they need when they run, so that `--help` answers at once."""

import sys


def main() -> None:
    """The program. For an ingest, another CPU loads the workers' libraries while this process loads its own."""
    from dicomprep import interrupts

    try:
        with interrupts.remembering():
            if sys.argv[1:2] == ["ingest"]:
                from dicomprep.pipeline import forkserver

                forkserver.start_ahead()
            from dicomprep.cli import program

            interrupts.check()
            program.run()
    except KeyboardInterrupt:
        sys.exit(130)
