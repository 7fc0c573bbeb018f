"""Finding the rows of a data set that are wrong, from the data set alone. These are functions over tensors."""
