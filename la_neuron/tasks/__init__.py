"""From one call to the prompts that answer it, and from their answers to one result."""
