"""Starting peers as processes."""
