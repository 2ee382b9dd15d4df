"""Pages and contact sheets that show what the model will see."""
