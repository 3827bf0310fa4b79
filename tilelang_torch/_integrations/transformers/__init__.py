"""Our attention in the models of Hugging Face transformers."""
