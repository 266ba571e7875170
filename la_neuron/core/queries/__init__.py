"""What a user asks for: the tasks, their labels and class files, and a prompt's wording."""
