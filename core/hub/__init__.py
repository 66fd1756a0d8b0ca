"""Finding models on disk, and fetching them from the Hugging Face hub."""
