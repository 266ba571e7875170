"""From a file or an array to upright 8-bit RGB: stills, pages of documents and frames of videos."""
