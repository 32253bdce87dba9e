"""The worker: the plugin, our activities, and what it holds in memory."""
