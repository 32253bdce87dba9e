"""Gets a cancel to the children of a run whose workflow task fails, or whose version is gone."""
