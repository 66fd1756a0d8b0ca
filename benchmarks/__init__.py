"""Speed beside peers. Run from the repository root, with nothing else running."""
