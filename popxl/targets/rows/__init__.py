"""Computing only the rows that a program goes on to use."""
