"""Fine-tunes pretrained language models on new text, and measures what they forget."""
