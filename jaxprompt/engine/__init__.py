"""The one training loop and the one prediction loop. They need only JAX, Flax, optax and NumPy."""
