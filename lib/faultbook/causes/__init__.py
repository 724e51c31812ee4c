"""The catalogue's format and loader, and the causes that belong to no class."""
