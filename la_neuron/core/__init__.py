"""What every part speaks: settings, queries, images, results and storage. It needs no model and no torch."""
