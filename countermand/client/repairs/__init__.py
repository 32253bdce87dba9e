"""Sees to runs that have closed with something left to do."""
