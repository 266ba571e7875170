# The real compiler's verdict on every graph, with no Neuron device and no weights. docs/reference/neuron.md explains it.
name: Neuron compiler

on:
  workflow_dispatch:
    inputs:
      flags:
        description: More flags for `la-neuron doctor --compile`, such as --buckets screens --tp 4
        type: string
  push:
    branches: [main]
    paths:
      - .github/workflows/neuron-compile.yml
      - buckets/**
      - compile/requirements-neuron.txt
      - compile/requirements-neuron-2.31.1.txt
      - la_neuron/engine/backends/**
      - la_neuron/engine/artifact/**
      - la_neuron/engine/model/**
      - la_neuron/engine/graphs.py
      - pyproject.toml
      - scripts/install_neuron.sh
      - scripts/install_runtime.sh

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}-${{ inputs.flags }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash  # with pipefail

jobs:
  compile:
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        sdk: [2.28.0, 2.31.1]
        target: [inf2, trn2]  # trn1 gets the same graphs as inf2
    steps:
      - uses: actions/checkout@v6
      - name: Make room for PyTorch and the compiler
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
          sudo fallocate --length 16G /compiler.swap
          sudo chmod 600 /compiler.swap
          sudo mkswap /compiler.swap
          sudo swapon /compiler.swap
      - name: Install the Neuron SDK
        env:
          SDK: ${{ matrix.sdk }}
        run: scripts/install_neuron.sh "$RUNNER_TEMP/venv"
      - name: Compile each graph
        env:
          TARGET: ${{ matrix.target }}
          FLAGS: ${{ inputs.flags }}
          TMPDIR: ${{ runner.temp }}
        run: |
          read -ra flags <<<"$FLAGS"
          "$RUNNER_TEMP/venv/bin/la-neuron" doctor --compile --target "$TARGET" "${flags[@]}" | tee report.txt
      - name: Show the report
        if: ${{ !cancelled() && hashFiles('report.txt') != '' }}
        run: sed 's/^/    /' report.txt >>"$GITHUB_STEP_SUMMARY"
      - name: Keep the compiler's logs
        if: always()  # a graph that the engine can do without fails no step
        uses: actions/upload-artifact@v6
        with:
          if-no-files-found: ignore
          name: logs-${{ matrix.sdk }}-${{ matrix.target }}
          path: ${{ runner.temp }}/la-neuron-trial-*/**/log-neuron-cc.txt
