"""The one part of Graphcore's `examples_utils` that its PopXL applications use: `parsing`."""
