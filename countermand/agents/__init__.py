"""One adapter per protocol, behind the interface in `base`."""
