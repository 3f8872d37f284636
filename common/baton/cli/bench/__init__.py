"""`baton bench`: load tests and their plot."""
