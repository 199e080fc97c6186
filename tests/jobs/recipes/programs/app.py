"""A Hydra application."""

import hydra
from train import train


@hydra.main(config_path=".", config_name="config", version_base=None)
def main(_):
    train()


if __name__ == "__main__":
    main()
