"""The launcher, and the life of a service process."""
