"""What no paper mentions: files, flags, checkpoints and speed.

Imports run one way: cli → training → models → data → config. Nothing here imports `common` or a script.
"""
