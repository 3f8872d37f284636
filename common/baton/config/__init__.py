"""Settings, stack files, pipelines, checkpoints, and the limits on a request."""
