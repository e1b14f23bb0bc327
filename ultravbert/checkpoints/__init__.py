"""Finding, assembling and converting checkpoints."""
