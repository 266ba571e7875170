"""Work on data sets: running over many files, and scoring and exporting what was saved."""
