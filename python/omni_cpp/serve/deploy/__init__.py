"""Running the application: as one process, or on Ray Serve."""
