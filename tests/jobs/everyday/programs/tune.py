"""Lightning looks for the largest batch that fits, and then trains with it."""

import lightning
import torch
from lightning.pytorch.tuner import Tuner
from take import meet

ACTIVATIONS = 48 << 20  # bytes for each sample


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.batch_size = torch.nn.Linear(64, 64), 2

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(1024, 64), batch_size=self.batch_size)

    def training_step(self, batch):
        activations = torch.empty(len(batch), ACTIVATIONS, dtype=torch.uint8, device=self.device)
        loss = torch.nn.functional.mse_loss(self.layer(batch), batch)
        del activations
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


model = Model()
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="gpu", devices=1, max_steps=3, **quiet)
Tuner(trainer).scale_batch_size(model, max_trials=7)
trainer.fit(model)
meet(1)
print(f"done: {trainer.global_step} steps with batches of {model.batch_size}")
