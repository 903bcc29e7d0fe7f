"""Runs tests in a process of their own, for settings that are read once, at import."""

import os
import sys
from pathlib import Path

import pytest


class _Share:
    """A plugin that keeps one in every `count` of the selected tests."""

    def __init__(self, index, count):
        self.index = index
        self.count = count

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = items[self.index :: self.count]


def run(*arguments, share=0, shares=1):
    """Exit with pytest's status. Paths start at tests/."""
    os.chdir(Path(__file__).parent.parent)
    sys.path.remove("")  # Or the folders of tests would now pass for packages.
    options = ["-q", "-p", "no:cacheprovider"]
    sys.exit(pytest.main([*options, *arguments], plugins=[_Share(share, shares)]))
