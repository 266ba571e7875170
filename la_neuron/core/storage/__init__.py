"""Reading and writing files, on this machine or in S3."""
