"""Prepares each process of a trial, before its script runs."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from lightning_prof.loops import script
from lightning_prof.sandbox.messages import ORDER, receive, run_folder
from lightning_prof.tune.messages import Order
from lightning_prof.tune.trial import logs, randomness
from lightning_prof.tune.trial.overrides import Overrides
from lightning_prof.tune.trial.sites import Sites


@dataclass
class Trial:
    folder: Path
    order: Order
    sites: Sites
    overrides: Overrides


@cache
def this_trial() -> Trial:
    folder = run_folder()
    order, sites = receive(folder / ORDER), Sites(folder)
    return Trial(folder, order, sites, Overrides(order.settings, order.sites, sites))


def start() -> None:
    trial = this_trial()
    trial.overrides.install()
    logs.divert(trial.folder / "logs")
    randomness.seed_on_import()
    if trial.order.pins_randomness:
        randomness.pin_loaders()
    script.watch_from_here()
