"""Hands over to the `moemesh` program that is installed inside the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).parent / "bin" / "moemesh"
    if not program.exists():
        sys.exit("moemesh: this package was built without the command (MOEMESH_BUILD_CLI=OFF)")
    # Python ignores these signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, ["moemesh", *sys.argv[1:]])


if __name__ == "__main__":
    main()
