"""What graphs cost, which buckets suit a workload, and how fast a back end really is."""
