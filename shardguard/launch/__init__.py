"""The policy process's Python side. spank/embed.c runs `server.Server`."""
