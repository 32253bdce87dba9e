"""What a worker does around each attempt at a step or an undo."""
