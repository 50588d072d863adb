"""A native runtime for MiniCPM-o 4.5."""
