"""A short-lived program that confines its own process, tells the host how, and then becomes the user's command."""

import json
import os
import socket
import sys
from dataclasses import asdict, dataclass, field

from lightning_prof.sandbox.linux import landlock, mounts, seccomp


@dataclass
class Plan:
    """How the host wants a command confined."""

    command: list[str]
    channel: int  # the descriptor of a socket to the host
    writable: list[str]
    overlays: dict[str, list[str]]  # by root, the folders to be written in; with none, Landlock works alone
    layers: str
    watches_every_write: bool


@dataclass
class Confinement:
    """What came of a `Plan`."""

    overlays: list[str] = field(default_factory=list)
    is_unprivileged: bool = False
    failure: str | None = None


def main() -> None:
    plan = Plan(**json.loads(sys.argv[1]))
    with socket.socket(fileno=plan.channel) as channel:
        try:
            confinement, listener = _confine(plan)
        except OSError as error:
            confinement = Confinement(failure=error.strerror or str(error))
            listener = None
        descriptors = [] if listener is None else [listener]
        socket.send_fds(channel, [json.dumps(asdict(confinement)).encode()], descriptors)
    if confinement.failure is None:
        os.execv(plan.command[0], plan.command)


def _confine(plan: Plan) -> tuple[Confinement, int | None]:
    """Confine this process. Return how, and the descriptor on which its paused calls arrive."""
    confinement = Confinement()
    version = landlock.version()
    if plan.overlays:
        confinement.is_unprivileged = mounts.enter_namespace()
        confinement.overlays = mounts.overlay(plan.overlays, plan.writable, plan.layers, confinement.is_unprivileged)
    elif not version:
        raise OSError("it needs Linux 5.13 or later, with Landlock turned on")
    if version:
        landlock.refuse_writes_outside([*plan.writable, *confinement.overlays])
    listener = seccomp.pause_at_writes(only_alterations=not plan.watches_every_write)
    if listener is None and not plan.overlays and version < landlock.VERSION_THAT_STOPS_TRUNCATION:
        raise OSError("before Linux 6.2 it lets a file be emptied")
    return confinement, listener
