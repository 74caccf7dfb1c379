"""Settings from dataclasses, files and the command line. See `simple_parsing_tools`."""
