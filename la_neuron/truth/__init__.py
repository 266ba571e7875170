"""Reads the boxes that people have drawn, and pairs their images with results. docs/labelling.md lists the formats."""
