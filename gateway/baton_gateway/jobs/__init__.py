"""Requests that outlive their connection, their workers and their gateway."""
