"""`jaxprompt doctor`, which checks the compiled code on this machine's devices. It needs no network and no data."""
