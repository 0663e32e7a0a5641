"""Fine-tuning of a face recognizer with a margin loss."""
