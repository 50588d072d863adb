"""The wire protocols, a folder for each, and the reading of JSON that they share."""
