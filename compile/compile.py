#!/usr/bin/env python3
"""The same as `la-neuron compile`: python compile/compile.py CHECKPOINT --out DIR --target inf2"""

import sys

from la_neuron.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["compile", *sys.argv[1:]]))
