# Python 3.12 gets later releases of Pillow, av, pyarrow and numpy than 3.11 does.
name: Newest releases

on:
  workflow_dispatch:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Make room for PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make newest PYTHON=python3.12
