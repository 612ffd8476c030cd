name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
        env:
          # The CPU build of torch, which spares several gigabytes.
          UV_TORCH_BACKEND: cpu

  desktop:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-latest, python: .venv/bin/python }
          - { os: windows-latest, python: .venv/Scripts/python }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: python make.py demo
      - run: python make.py test
      - run: ${{ matrix.python }} .ci/main_jobs.py
        if: ${{ !cancelled() }}
