"""What keeps one sample from the next, and the model as it was."""
