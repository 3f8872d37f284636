"""Who used what, and the limits that hold across gateways."""
