"""The `moekit` command of a wheel. It stands outside the package, whose import waits seconds for PyTorch."""

import os
import signal
import sys
from importlib.metadata import distribution


def main() -> None:
    program = str(distribution("moekit").locate_file("moekit/_native/moekit"))
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, ["moekit", *sys.argv[1:]])
