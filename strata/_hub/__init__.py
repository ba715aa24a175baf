"""Names of models on the Hugging Face hub, and their files."""
