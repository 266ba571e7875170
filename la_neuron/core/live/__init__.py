"""Live video: a stream or a camera, read so that only its newest frame is ever searched."""
