"""What runs in a worker: our activities, the plugin, logs, and a local Temporal."""
