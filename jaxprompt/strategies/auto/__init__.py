"""The default method, which fits linear probes on the features of frozen models."""
