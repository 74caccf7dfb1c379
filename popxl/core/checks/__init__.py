"""The errors in a user's program that PopXL reports when a Session is made."""
