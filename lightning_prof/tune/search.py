"""Tries one setting after another, each on top of those that have helped."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, replace

from lightning_prof.tune.candidates import Candidate, candidates, numeric_candidates
from lightning_prof.tune.gain import one_off_cost, seconds_a_step
from lightning_prof.tune.messages import Measurement, Settings
from lightning_prof.tune.race import Race
from lightning_prof.tune.result import NO_TIME, Outcome, Tried, Tuning
from lightning_prof.tune.sameness import doubt_about
from lightning_prof.tune.settings import NAMES, NUMERIC, edit_for
from lightning_prof.tune.training_check import TrainingCheck
from lightning_prof.tune.trials import OutOfTimeError, TrialError, Trials
from lightning_prof.tune.values import best_value

_UNUSABLE = ("changes_training", "failed", "out_of_memory", "timed_out")


class Search:
    def __init__(self, trials: Trials, only: Collection[str] = ()) -> None:
        self._trials, self._only = trials, only or NAMES
        self._tuning = Tuning()
        self._kept: Settings = {}
        self._advice: Settings = {}
        self._is_reseeded = self._is_complete = False

    def run(self) -> None:
        """Raises `TrialError` or `OutOfTimeError` only where the script cannot be measured as it is."""
        self._probe = probe = self._trials.probe()
        self._advice = {one.setting: one.value for finding in probe.report.findings for one in finding.changes}
        self._tuning.steps, self._tuning.step_s = self._trials.order.steps or 0, seconds_a_step(probe)
        try:
            while len(self._references()) < 2:  # only two runs can show whether the script differs from itself
                self._tuning.step_s = seconds_a_step(self._trials.run({}))
        except OutOfTimeError:
            return
        self._add_notes(probe)
        self._try_each(candidates(self._advice, self._latest))
        self._try_together()
        self._try_each(numeric_candidates(self._latest()))
        self._is_complete = True

    def result(self) -> Tuning:
        """What is known so far."""
        tuning = replace(self._tuning, trials=self._trials.count, seconds=round(self._trials.elapsed_s, 1))
        usual = [one for one in tuning.left_out if one.setting not in NUMERIC]
        if tuning.changes:
            tuning.verdict = "helped"
        elif self._is_complete and not any(one.reason == NO_TIME for one in usual):
            tuning.verdict = "too_noisy" if any(one.outcome == "too_noisy" for one in usual) else "nothing_helped"
        return tuning

    def _latest(self) -> Measurement:
        return self._trials.all_with(self._kept)[-1]

    def _references(self) -> list[Measurement]:
        """The runs whose weights the next change must match."""
        is_twin = not self._kept and self._probe.ending == "stopped"
        return [*([self._probe] if is_twin else []), *self._trials.all_with(self._kept)]

    def _add_notes(self, probe: Measurement) -> None:
        notes = self._tuning.notes
        if (doubt := doubt_about(self._references())) is not None:
            notes.append(doubt)
        if probe.ending == "script_ended" and not probe.has_trainer:
            notes.append("The loop ended before the first trial could stop it, so the code after it has run once.")
        if not probe.epoch_starts and probe.ending == "stopped" and "loader" in probe.sites:
            notes.append("No epoch ends within a trial, so what happens between epochs was not measured.")
        if untried := [name for name in self._advice if name not in NAMES]:
            notes.append(f"The findings also advise a change to {' and '.join(untried)}, which a trial cannot measure.")

    def _try_each(self, all_candidates: Iterable[Candidate]) -> None:
        for candidate in all_candidates:
            wrong = {one.setting for one in self._tuning.left_out if one.outcome in _UNUSABLE}
            if candidate.setting in self._only and wrong.isdisjoint(candidate.together_with):
                self._file(self._try(candidate))

    def _try(self, candidate: Candidate) -> Tried:
        tried = Tried(candidate.setting, candidate.values[candidate.first], together_with=candidate.together_with)
        tried.on_top_of = dict(self._kept)
        race = None
        try:
            base_run = self._trials.fresh(self._kept)
            tried.value, new_run = best_value(self._trials, self._kept, candidate, base_run)
            race = Race(self._trials, self._kept, self._kept | candidate.settings(tried.value))
            race.add(base_run, new_run)
            tried.outcome = "slower" if new_run.ending == "given_up" else self._judge(tried, race)
        except TrialError as error:
            return replace(tried, outcome=error.outcome, reason=error.reason)
        except OutOfTimeError:
            tried.outcome, tried.reason = "not_tried" if race is None else race.gain.unproven(), NO_TIME
        return tried if race is None else replace(tried, **asdict(race.gain))

    def _judge(self, tried: Tried, race: Race) -> Outcome:
        """Training is checked first, so that no time goes into measuring a change that cannot be kept."""
        is_likely, check = tried.setting in self._advice, TrainingCheck(self._trials, self._probe, tried)
        if (judgement := race.gain.judgement(is_likely)) is not None:
            check.compare(self._references(), race.new_runs)
            return judgement
        if check.objection(self._references(), race.new_runs) == "changes_training":
            return "changes_training"
        if (judgement := race.decide(is_likely)) != "faster":
            return judgement
        tried.one_off_s, tried.payback_steps = one_off_cost(race.base_runs, race.new_runs) or (None, None)
        objection = check.objection(self._references(), race.new_runs)
        if objection is None and not self._kept and not tried.is_numeric:
            self._tuning.together = race.gain
        return objection or "faster"

    def _file(self, tried: Tried) -> None:
        tuning = self._tuning
        settings = tried.together_with | {tried.setting: tried.value}
        is_exact = tried.outcome == "faster" and not tried.is_numeric
        if is_exact and self._is_reseeded:
            tried.outcome = "other_random_numbers"
            tried.reason = "It was measured only on top of a change that draws other random numbers."
        elif is_exact and tried.on_top_of:
            tuning.together = None
        self._is_reseeded |= tried.outcome == "other_random_numbers"
        # Threads that round differently are not kept, since the changes that follow must gain without them.
        if (
            is_exact
            or tried.outcome == "other_random_numbers"
            or (tried.outcome == "faster" and tried.setting in NUMERIC)
        ):
            self._kept = self._kept | settings
        helpful = tuning.numeric_changes if tried.is_numeric else tuning.changes
        # A program that applies `changes` needs each of the settings that were tried as one.
        for setting, value in settings.items() if tried.outcome == "faster" else [(tried.setting, tried.value)]:
            others = {name: other for name, other in settings.items() if name != setting}
            entry = replace(tried, setting=setting, value=value, together_with=others)
            site, entry.edit = edit_for(setting, value, self._probe.sites, self._probe.has_trainer)
            entry.place, entry.source = (site.place, site.source) if site else (None, None)
            (helpful if tried.outcome == "faster" else tuning.left_out).append(entry)

    def _try_together(self) -> None:
        """Measure the script as it is against all of `changes`. If they then lose, none is recommended."""
        tuning = self._tuning
        if not any(one.on_top_of for one in tuning.changes):
            return  # one race has measured them all
        race = Race(self._trials, {}, {one.setting: one.value for one in tuning.changes})
        try:
            judgement = race.decide(is_likely=True)
        except (TrialError, OutOfTimeError):
            judgement = None
        if judgement == "faster":
            tuning.together = race.gain
        elif judgement in ("no_gain", "slower"):
            reason = "It seemed to help, but the changes gained nothing when they were measured together."
            tuning.left_out += [replace(one, outcome="too_noisy", reason=reason) for one in tuning.changes]
            tuning.changes, self._kept, self._is_reseeded = [], {}, False
        else:
            tuning.notes.append("The gain of all the changes together could not be settled within the budget.")
