"""What `attend.py` and `stop.py` need for their work on agents' tasks."""
