"""From a caller's query to prompts for the loop, and from their answers to one result."""
