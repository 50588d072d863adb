"""The server behind `omni-cpp serve`. Its routes and flags are public; these modules are not."""
