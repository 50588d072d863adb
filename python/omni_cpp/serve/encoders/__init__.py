"""Encoder workers: the vision and audio towers in other processes."""
