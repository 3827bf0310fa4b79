"""Our attention and experts in the models of Hugging Face transformers."""
