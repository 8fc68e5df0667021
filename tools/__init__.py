"""What training never calls. Each tool runs as `python -m tools.NAME`."""
