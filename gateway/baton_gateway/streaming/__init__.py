"""Turns the stages' events into the client's events."""
