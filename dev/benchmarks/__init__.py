"""`make bench`: Countermand beside the alternatives, on one server and the same agents."""
