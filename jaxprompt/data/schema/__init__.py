"""Finding the texts, labels and entities in the columns of a table."""
