"""The adapters of a folder that changes while the worker serves, and the device memory that they share."""
