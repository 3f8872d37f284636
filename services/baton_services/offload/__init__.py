"""Keeps weights in the host's memory, and brings them to the device while they run."""
