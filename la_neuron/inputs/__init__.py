"""From what users bring to what the model takes: images, labels and prompts. numpy and Pillow only."""
