"""A Temporal Fusion Transformer of PyTorch Forecasting, trained on made-up series by Lightning's Trainer.

The dataset cuts and scales every window anew in each epoch, and the training waits for it.
"""

import functools

import lightning.pytorch as pl
import truth
from pytorch_forecasting import GroupNormalizer, QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.data.examples import generate_ar_data

HORIZON = 6

if __name__ == "__main__":
    pl.seed_everything(0)
    table = generate_ar_data(n_series=26, timesteps=95, seed=0).astype({"series": str})
    training = TimeSeriesDataSet(
        table[table.time_idx <= table.time_idx.max() - HORIZON],
        time_idx="time_idx",
        target="value",
        group_ids=["series"],
        max_encoder_length=24,
        max_prediction_length=HORIZON,
        static_categoricals=["series"],
        time_varying_known_reals=["time_idx"],
        time_varying_unknown_reals=["value"],
        target_normalizer=GroupNormalizer(groups=["series"]),
        add_relative_time_idx=True,
        add_target_scales=True,
    )
    validation = TimeSeriesDataSet.from_dataset(training, table, predict=True, stop_randomization=True)
    if truth.remedy("cache_samples"):
        TimeSeriesDataSet.__getitem__ = functools.cache(TimeSeriesDataSet.__getitem__)
    options = {"num_workers": 2, "persistent_workers": True} if truth.remedy("workers") else {}
    train_loader = training.to_dataloader(train=True, batch_size=64, **options)
    validation_loader = validation.to_dataloader(train=False, batch_size=64)
    model = TemporalFusionTransformer.from_dataset(training, learning_rate=0.03, loss=QuantileLoss())
    trainer = pl.Trainer(max_epochs=3, gradient_clip_val=0.1)

    epoch_loop = trainer.fit_loop.epoch_loop
    truth.time_calls(trainer.fit_loop, "run", "other")
    truth.time_calls(epoch_loop, "advance", "gradient")
    truth.time_calls(epoch_loop.val_loop, "run", "validation")
    truth.count_calls(trainer.strategy, "training_step", lambda batch, index: len(batch[0]["encoder_lengths"]))
    trainer.fit(model, train_dataloaders=train_loader, val_dataloaders=validation_loader)
    truth.finish(model)
