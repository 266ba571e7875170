"""What a call returns: its detections, and their parsing, drawing and JSON form."""
