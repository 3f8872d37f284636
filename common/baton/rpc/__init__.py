"""gRPC plumbing: the server, channels, credentials, statuses, calls to a stage, and the tensor codec."""
