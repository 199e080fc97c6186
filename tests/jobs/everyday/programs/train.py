"""Training steps with plain PyTorch. A simulated GPU runs no kernels, so only a real one lowers the loss."""

import torch
from take import meet

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4096, 8192), torch.nn.ReLU(), torch.nn.Linear(8192, 4096)).cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
batch, losses = torch.randn(256, 4096, device="cuda"), []
for _ in range(5):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(batch), batch)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
meet(1)
print(f"done: the loss went from {losses[0]} to {losses[-1]}")
