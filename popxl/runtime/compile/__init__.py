"""From a lowered program to an executable, through the cache."""
