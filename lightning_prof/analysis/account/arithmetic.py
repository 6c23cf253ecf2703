"""The rows that hold the model's own arithmetic, in which the findings about waste inside a step have their cost."""

from lightning_prof._phases import is_in_a_pass
from lightning_prof.analysis.account.costs import Account, Costs

BACKWARD = "gradient/backward"
_SCALE_ALL_ARITHMETIC = ("padding", "recompute")


def arithmetic(account: Account) -> Costs:
    """Those of forward and backward that are still unclaimed: on a GPU, the time in which it was at work."""
    report = account.report
    costs = account.unclaimed().where(lambda cost: is_in_a_pass(cost.phase, report.stage))
    if account.has_idle_time:
        return costs.caused_by("device")
    if report.system.device not in ("cpu", None) and report.timeline == "host" and not report.settings.sync_device:
        return Costs()  # the host's times are only those of the launches
    costs = costs.caused_by("work", "device", "no_cpu", "blocked")
    return costs.where(lambda cost: cost.cause == "device" or cost.kind in (None, "arithmetic"))


def unclaimed_share(account: Account) -> float:
    """What the earlier findings have left of the passes. Gains multiply, so a later one has only this share."""
    passes = account.costs.where(lambda cost: is_in_a_pass(cost.phase, account.report.stage))
    claimed = passes.where(lambda cost: cost.finding is not None and cost.finding.kind in _SCALE_ALL_ARITHMETIC)
    left_s = arithmetic(account).seconds
    return left_s / (left_s + claimed.seconds) if left_s > 0 else 0.0
