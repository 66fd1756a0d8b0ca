"""Text in and out of the generation engine."""
