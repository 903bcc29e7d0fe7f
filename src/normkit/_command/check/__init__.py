"""`normkit check` compares results with the float64 reference, on the user's own hardware."""

import argparse

from normkit._command.check import accuracy, devices


def main(options: argparse.Namespace) -> None:
    if options.accuracy:
        accuracy.main()
    else:
        devices.main()
