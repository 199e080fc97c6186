"""The policy process. spank/embed.c calls `process`."""
