"""A module for each file format, with its reader beside its writer. `readers` and `writers` list them.

A reader returns a `truth.TruthSet`, whose images `pairing` finds in a run. A writer takes a `selection.Selection`.
"""
