"""What the code of a step can use."""
