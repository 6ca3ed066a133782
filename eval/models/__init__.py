"""Model loading, prompt processing, and the differences between model families."""
