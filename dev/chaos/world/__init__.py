"""The other sides. They misbehave, and each keeps a log of what it really did."""
