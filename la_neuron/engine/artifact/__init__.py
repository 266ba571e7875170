"""The compiled artifact, whatever its target: build options, manifest, weights, folder and the check of its HLO."""
