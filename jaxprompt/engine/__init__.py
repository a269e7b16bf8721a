"""The training, prediction and decoding loops that all methods share. They need only JAX, Flax, optax and NumPy."""
