"""What every worker has: its process, engine, device, memory and watchdog."""
