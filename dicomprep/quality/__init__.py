"""What is wrong with a data set: copies, odd images, labels that follow a subgroup, and a model's errors."""
