"""Model families: for each, its configuration, its weights and their wiring."""
