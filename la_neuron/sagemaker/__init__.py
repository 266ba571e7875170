"""From an artifact to a SageMaker endpoint, and back to nothing. `endpoint.py` has the four verbs."""
