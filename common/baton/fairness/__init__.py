"""What the gateway and the workers use to divide time and places between API keys."""
