"""What every method is built from: base classes, the registry and shared helpers."""
