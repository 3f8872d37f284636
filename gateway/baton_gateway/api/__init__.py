"""The request path that gRPC and HTTP share, and API keys."""
