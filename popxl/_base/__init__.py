"""What every layer may use. Nothing here knows the IR."""
