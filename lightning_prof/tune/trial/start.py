"""Prepares each process of a trial, before its script runs."""

from functools import cache
from typing import Any

from lightning_prof.engine import history
from lightning_prof.loops import script
from lightning_prof.sandbox.messages import ORDER, receive, run_folder
from lightning_prof.tune.trial import logs, randomness
from lightning_prof.tune.trial.overrides import Overrides, Trial
from lightning_prof.tune.trial.sites import Sites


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
    history.of_this_process.subscribers.append(_supervisor_for)
    script.watch_from_here()


def _supervisor_for(run: Any) -> Any:
    from lightning_prof.tune.trial.supervisor import supervise  # it imports torch, which the script must do first

    return supervise(run, this_trial())
