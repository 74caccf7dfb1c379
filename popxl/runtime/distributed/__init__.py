"""Jobs of several processes, and their launcher."""
