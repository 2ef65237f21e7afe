"""Lightning's `Trainer` within a budget. The two lines that name snugfit are all that is new.

python examples/lightning_trainer.py
"""

import lightning
import torch
from torch import nn

import snugfit


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 4), nn.Linear(64, 2)

    def training_step(self, batch, batch_index):
        sequences, labels = batch
        loss = nn.functional.cross_entropy(self.head(self.encoder(sequences).mean(1)), labels)
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_):
        print({"loss": float(self.trainer.callback_metrics["loss"])})

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


lightning.seed_everything(0)
sequences = torch.randn(64, 128, 64)
data = torch.utils.data.TensorDataset(sequences, (sequences[..., 0].mean(1) > 0).long())
trainer = lightning.Trainer(
    max_epochs=1, accelerator="cpu", gradient_clip_val=1.0, enable_progress_bar=False
)
snugfit.set_budget(trainer, "1.25GiB")
trainer.fit(Classifier(), torch.utils.data.DataLoader(data, batch_size=8))
