"""Runs a program so that none of its processes can outlive it unseen."""
