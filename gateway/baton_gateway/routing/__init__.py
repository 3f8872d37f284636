"""Replicas, load balancing, prefix affinity and failover."""
