"""Lightning calls these for every Trainer and every Fabric, through entry points. While off, they import nothing."""

from typing import Any

from lightning_prof._switches import switch


def callbacks() -> list[Any]:
    if not switch("LIGHTNING_PROF"):
        return []
    from lightning_prof.loops import script

    return script.callbacks_of_a_new_trainer()


def fabric_callbacks() -> list[Any]:
    """A Fabric has no loop of its own to call a callback from, so its script is watched as a plain one."""
    if switch("LIGHTNING_PROF"):
        from lightning_prof.loops import script

        script.watch_from_here()
    return []
