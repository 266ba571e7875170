"""From a caller's query to prompts for the engine, and from their answers to one result."""
