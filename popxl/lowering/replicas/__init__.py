"""Running many replicas on few devices."""
