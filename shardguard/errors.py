"""The kinds of failure that shardguard reports in one line, without a traceback."""


class ShardguardError(RuntimeError):
    """Its message names the cause and, where there is one, the remedy."""


class SettingError(ShardguardError):
    """The plugstack line has an unknown key or a bad value."""


class ShareError(ShardguardError):
    """The job holds shards, but its share of the GPU cannot be found."""


class SlurmError(ShardguardError):
    """Slurm did not answer, or refused."""


class SetupError(ShardguardError):
    """The plugin could not be built, or a sandbox could not be started."""
