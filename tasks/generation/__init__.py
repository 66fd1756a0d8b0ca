"""The generation engine: many sequences through one decoder, a step at a time."""
