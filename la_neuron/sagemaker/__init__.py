"""From a checkpoint to a SageMaker endpoint and back. `compile_job.py` and `endpoint.py` have the verbs."""
