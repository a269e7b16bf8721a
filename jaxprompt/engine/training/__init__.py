"""The compiled training loop, with its batches, optimizers and checkpoints."""
