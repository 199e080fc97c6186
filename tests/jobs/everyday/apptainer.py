"""What makes a plain `apptainer exec "$IMAGE" python` work in a job. None of it is for shardguard."""

from tests.jobs.containers.test_apptainer import Site


class Apptainer:
    """The containers' tests' Apptainer and image, under a configuration that has no recipe."""

    def __init__(self, cluster, gpus, folder):
        self._folder = folder
        self.bin = Site(
            cluster, gpus, folder, cluster.installation.prefix / "share/shardguard/containers"
        ).bin

    def variables(self, job_folder, binds):
        """The image is a few links, so `binds` bring /usr and the frameworks."""
        return {
            "IMAGE": str(self._folder / "plain"),
            "APPTAINER_CONFIG_FILE": str(self._folder / "plain.conf"),
            "APPTAINER_BIND": ",".join(map(str, [*binds, job_folder])),
            "APPTAINER_CWD": str(job_folder),
            "APPTAINERENV_PREPEND_PATH": str(job_folder / "bin"),
        }
