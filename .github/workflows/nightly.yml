name: JAX nightly

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  nightly:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - run: .ci/run nightly
        env:
          JAX_NIGHTLY_INDEX: ${{ vars.JAX_NIGHTLY_INDEX }}
