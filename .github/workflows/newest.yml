# The kernels reach each framework through private APIs, which any release may change.
name: Newest frameworks

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make .venv/dev
      - run: .venv/bin/pip install --upgrade keras tensorflow jax jaxlib torch numba
      - run: make --keep-going test test-exports
