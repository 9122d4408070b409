"""The `packmat` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's handler would only act after the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_in_terminal(["packmat", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
