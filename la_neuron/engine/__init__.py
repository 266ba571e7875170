"""From a call to its result, on a device. `detector.py` and `compile.py` are the ways in."""
