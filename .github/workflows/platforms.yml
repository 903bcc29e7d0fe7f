# The NumPy and PyTorch tests on real machines of each platform. `.ci/run` has all the other tests.
name: platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install
        run: python -m pip install ".[torch]" expecttest hypothesis onnx pytest pytest-xdist
      - name: Check the kernels
        run: |
          normkit info
          normkit check
      - name: Test
        run: python -m pytest -n auto @.ci/portable-tests
      - name: Time beside PyTorch
        run: normkit bench --quick
