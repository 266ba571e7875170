"""What a call returns: parsing, merging, drawing and export. No torch."""
