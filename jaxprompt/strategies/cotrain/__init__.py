"""Co-training, in which a prompted model and a small model label texts for each other."""
