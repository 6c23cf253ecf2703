"""This project's own demo, DAgger on two small mazes, in a Lightning Trainer with the settings of its command."""

import truth
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger

from lightning_prof.workloads.grid_dagger import GridDAgger

seed_everything(0)
model = GridDAgger(num_envs=32 if truth.remedy("more_envs") else 16)
trainer = Trainer(
    devices=1,
    max_epochs=8,
    check_val_every_n_epoch=4 if truth.remedy("validate_less") else 1,
    gradient_clip_val=1.0,
    num_sanity_val_steps=0,
    log_every_n_steps=10,
    enable_model_summary=False,
    default_root_dir="runs",
    logger=CSVLogger("runs", name="logs"),
)

truth.time_calls(trainer.fit_loop, "run", "other")
truth.time_calls(GridDAgger, "_collect_if_due", "rollout")
truth.time_calls(GridDAgger, "_next_batch", "gradient")
truth.time_calls(trainer.fit_loop.epoch_loop.automatic_optimization, "run", "gradient")
truth.time_calls(trainer.fit_loop.epoch_loop.val_loop, "run", "validation")
truth.count_calls(GridDAgger, "training_step", lambda self, batch, batch_idx: len(batch.valid))
trainer.fit(model)
truth.finish(model)
