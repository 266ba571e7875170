"""What every target shares at compile time: bucket profiles, the plan of graphs, checks, the artifact."""
