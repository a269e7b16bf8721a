"""The predictor that `auto` fits, and the features that it uses."""
