"""The one recipe behind `make install` and `shardguard build`. It needs the standard library alone."""
