"""Who may take part in a run, and how they prove it. Nothing here touches the network."""
