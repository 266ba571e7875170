"""The files that a run is about: folders, globs, manifests and S3 Inventory reports, and their shards."""
