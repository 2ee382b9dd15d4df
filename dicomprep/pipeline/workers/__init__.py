"""The processes and clusters that decode files for a run."""
