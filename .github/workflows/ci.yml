name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      stages:
        description: Stages of .ci/run, such as "aarch64". With none, the usual ones run.

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # Some stages install from the clone's git URL.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - if: contains(inputs.stages, 'aarch64')
        run: sudo apt-get update && sudo apt-get install qemu-user g++-aarch64-linux-gnu
      - run: .ci/run "$STAGES"
        env:
          STAGES: ${{ inputs.stages }}
