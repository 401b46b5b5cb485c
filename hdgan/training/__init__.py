"""Losses, the step, the loop, checkpoints and callbacks."""
