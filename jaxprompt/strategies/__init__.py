"""Strategies are whole training algorithms. Each takes training data and returns a predictor."""
