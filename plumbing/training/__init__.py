"""A run: its output directory, checkpoints, log, metrics, figures, precision and CUDA graph."""
