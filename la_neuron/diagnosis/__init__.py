"""Checks of a machine and of an artifact, for when the answers are wrong or do not come."""
