"""The tools behind `doctor`, `verify`, `bench`, `plan` and `tune`."""
