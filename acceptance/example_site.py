"""A ReFrame configuration for shardguard's acceptance suite. Copy it, or add its parts to the site's own."""

site_configuration = {
    "systems": [
        {
            "name": "cluster",
            "hostnames": [".*"],
            "modules_system": "lmod",
            # One partition for each type of sharded GPU.
            "partitions": [
                {
                    "name": "a100",
                    "scheduler": "slurm",  # or "squeue", where Slurm keeps no accounting
                    "launcher": "srun",
                    "access": ["--partition=gpu", "--mem=16G"],  # room for two tasks with a framework each
                    "environs": ["pytorch", "jax", "tensorflow"],
                    "max_jobs": 2,  # each takes a whole GPU
                    "features": ["shard"],  # the suite runs on the partitions that have this
                    "resources": [{"name": "shard", "options": ["--gres=shard:a100:{count}"]}],
                    "extras": {
                        "shardguard": {
                            "gpu_memory_mib": 81920,  # as nvidia-smi prints it
                            "shards_per_gpu": 8,
                            # The rest may be left out. These are the defaults.
                            "shards": 1,  # for each capped step; 2 GiB or more, and at most half of the GPU
                            "headroom_mib": 512,  # this and the next two as in plugstack.conf
                            "layers": "env,python,driver,view",
                            "allow_off": True,
                        }
                    },
                }
            ],
        }
    ],
    # A framework is tested in each environment that has it as a feature.
    "environments": [
        {"name": "pytorch", "features": ["pytorch"], "modules": ["PyTorch"]},
        {"name": "jax", "features": ["jax"], "prepare_cmds": [". /apps/venvs/jax/bin/activate"]},
        {
            "name": "tensorflow",
            "features": ["tensorflow"],
            "extras": {"python": "apptainer exec --nv /apps/images/tensorflow.sif python3"},
        },
    ],
}
