"""Tensor parallelism: one stage across several devices.

Rank 0, the leader, is the service: it schedules, samples, decides for the caches and holds all that lies outside the
transformer's blocks. The others hold shards of the blocks and of the key/value state, and run what the leader calls.
"""
