"""One stage across several devices, by tensor, sequence and guidance parallelism.

Rank 0, the leader, is the service: it schedules, samples, decides for the caches and runs all that lies outside the
transformer's blocks. The others run their share of the blocks when the leader calls.
"""
