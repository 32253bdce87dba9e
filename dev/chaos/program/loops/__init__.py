"""Real frameworks' loops in the workflow. A worker imports only those that its piece has."""
