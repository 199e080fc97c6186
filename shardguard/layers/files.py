"""Where the layers' files are on this node."""


class Files:
    def __init__(self, package: str, guard: str = "", ledger: str = "") -> None:
        self.library = guard.rpartition("/")[0]  # PREFIX/lib/shardguard; "" without an installation
        self.hook = package + "/hook/site"
        self.guard = guard
        self.ledger = ledger  # "" where root could not make one
