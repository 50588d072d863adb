"""OpenBMB's Realtime API for MiniCPM-o."""
