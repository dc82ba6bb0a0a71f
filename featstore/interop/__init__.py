"""featstore inside other libraries. Each package here imports the library that it serves."""
