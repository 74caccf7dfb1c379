"""The IR as plain data. Internal: nothing here is supported API."""
