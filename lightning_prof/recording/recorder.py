"""Gives every instant of one thread to exactly one phase."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from threading import RLock
from typing import Any, NamedTuple, Protocol, TypedDict

from lightning_prof._errors import Guard
from lightning_prof._phases import top_of
from lightning_prof._secrets import masked_text
from lightning_prof.recording.budget import Budget
from lightning_prof.recording.counters import Counters
from lightning_prof.recording.ledger import Ledger, Span
from lightning_prof.recording.tree import Frame, Node, Opener, PhaseTree, plus

MAX_DEPTH = 64
_MAX_KEPT_FRAMES = 8192
MAX_PHASE_SAMPLES = 512


class Listener:
    """Is told of each phase boundary, just before the host clock is read."""

    job = "following phases"

    def entered(self, node: Node) -> None:
        pass

    def left(self, node: Node) -> None:
        pass

    def cut(self, span: Span) -> None:
        pass

    def refiled(self, node: Node) -> None:
        """The time since the last boundary belongs to `node`. The open phase goes on."""

    def divided(self, first: Node, second: Node, share: float) -> None:
        """The same for two phases, where it is not known when the second began. On the host it has about that share."""

    def earlier_time(self, row: list[float]) -> None:
        """The open span gains these seconds, which passed before the run began."""

    def edit_row(self, edit: Callable[[list[float]], None]) -> None:
        """A listener that keeps a row of its own must call `edit` on it, as it stands at this instant."""


class Shortcut(NamedTuple):
    """What a hook calls on a recorder's thread, in place of its general way, which costs several times as much."""

    before: Callable[[Any], bool | None] | None  # it gets the first argument, and returns True to leave `after` out
    after: Callable[[Any, BaseException | None], object] | None  # it gets the result and the error


class EnvWatch(Protocol):
    """Is told of each call of an environment's `step` and `reset`, through the recorder's shortcuts of those names."""

    def actor_calls(self) -> None:
        """Is called before a `step` or `reset` on a thread other than the one that trains."""

    def actor_stepped(self, envs: int, result: Any) -> None:
        """Is called after such a `step`."""

    def is_between_steps(self) -> bool:
        """Whether the last phase boundary was the end of an environment's call."""

    def has_just_seen_a_call(self) -> bool:
        """Whether the last phase boundary was made for a call that may be the policy's."""


class PhaseSample(TypedDict, total=False):
    """The phase in which another thread saw the run. It changes if that time is filed anew."""

    index: int
    since: float  # the phase boundary before it
    at: float  # its own time, which is added a moment later


class Recorder:
    """Adds the time since the last boundary to the open phase, and hands each span's row to the ledger."""

    def __init__(self, clock: Callable[[], float], guard: Guard, stage: str = "fit", recent_steps: int = 0) -> None:
        self.recent_steps = recent_steps
        self.clock = clock
        self.tree = PhaseTree(stage, guard)
        self.lock = RLock()  # held while the ledger changes, since the background thread reads it
        self.frame = Frame(self.tree.by_path["other"])
        self.row = [0.0] * len(self.tree.nodes)
        self.started = self.last = clock()
        self.listeners: tuple[Listener, ...] = ()
        self.shortcuts: dict[str, Shortcut] = {}  # by the name of the hook
        # The shortcut for the events of blocks and updates. Read it only once, as another thread may take it away.
        self.send_directly: Callable[..., None] | None = None
        self.budget = Budget(clock)
        self.hooked_calls = 0  # through the wrappers that every step calls, which are too brief to time
        self.phase_samples: deque[PhaseSample] = deque(maxlen=MAX_PHASE_SAMPLES)
        self.counters: Counters | None = None  # these two are set while a run records
        self.env_watch: EnvWatch | None = None
        # The boundary at which a gap between an environment's steps began, if nothing is expected in it
        self.quiet_gap: float | None = None
        self.is_block_skipped = False  # whether the latest `no_grad` block began in such a gap, and so sent no event
        self._ledger = Ledger(self.tree, recent_steps)
        self._guard = guard
        self._kept_frames = 0
        self._unpopped: list[str] = []  # pushes that outlived the action they were made in
        self._calls_before_span: list[int] = []
        self._error: tuple[int, str] | None = None

    @property
    def current(self) -> Node:
        return self.frame.node

    @property
    def ledger(self) -> Ledger:
        """The host's ledger, with every span that has been cut."""
        with self.lock:
            return self._ledger.summed()

    def in_run(self) -> "Recorder":
        """A recorder that stands in for a run that is still to start may start it here, and return the run's."""
        return self

    def enter(self, opener: Opener) -> None:
        inner = self.frame.inner.get(opener)
        if inner is None:
            if self.frame.depth >= MAX_DEPTH and not opener.automatic:
                self._enter_too_deep(opener)
                return
            inner = self._new_frame(opener)
        if self.listeners:
            self._notify("entered", inner.node)
        now = self.clock()  # a call of `_switch_to` would double what this costs
        self.row[self.frame.index] += now - self.last
        self.last, self.frame = now, inner
        if inner.is_call:
            inner.node.calls += 1

    def leave(self, opener: Opener, kind: object = None, error: BaseException | None = None, _: object = None) -> None:
        """End `opener`'s phase. The other arguments are those of `__exit__`."""
        if error is not None:
            self.note_error(error)
        frame = self.frame
        if frame.opener is not opener:
            self._leave_out_of_order(opener)
            return
        if self.listeners:
            self._notify("left", frame.node)
        now = self.clock()
        self.row[frame.index] += now - self.last
        self.last, self.frame = now, frame.outer

    def _switch_to(self, frame: Frame) -> None:
        now = self.clock()
        self.row[self.frame.index] += now - self.last
        self.last = now
        self.frame = frame

    def pop(self) -> None:
        """End the latest `range_push`."""
        if self._leave_too_deep():
            return
        for opener in self._own_openers():
            if opener.pushed:
                self.leave(opener)
                return
        if self._unpopped:
            self._unpopped.pop()
        else:
            self._warn_unbalanced(
                "range_pop() had no range_push() to end, and was ignored. Remove it, or add the push."
            )

    def cut(self, span: Span) -> None:
        """End a span here. Open phases go on into the next one."""
        if self.listeners:
            self._notify("cut", span)
        with self.lock:
            fresh = [0.0] * len(self.row)
            now = self.clock()
            row, self.row = self.row, fresh
            row[self.frame.index] += now - self.last
            self.last = now
            self._ledger.add(span, row)
            if span.warmup and span.step is not None:
                self._move_calls_to_warmup()

    def refile_stretch(self, opener: Opener | None, is_call: bool = False) -> None:
        """Make a boundary, and file the time since the last as if `opener` had been entered for it."""
        frame = self.frame if opener is None else self.frame_of(opener)
        if self.listeners:
            self._notify("refiled", frame.node)
        for phase_sample in self.phase_samples_since(self.last):
            phase_sample["index"] = frame.index
        now = self.clock()
        self.row[frame.index] += now - self.last
        self.last = now
        if is_call:
            frame.node.calls += 1

    def divide_stretch(self, first: Opener | None, second: Opener, share: float, most_s: float, is_call: bool) -> None:
        """The same for two phases. The second gets the call, and that `share` of the first `most_s` seconds."""
        frame = self.frame
        earlier = frame if first is None else frame.inner.get(first) or self._new_frame(first)
        later = frame.inner.get(second) or self._new_frame(second)
        if self.listeners:
            so_far_s = self.clock() - self.last
            self._notify("divided", earlier.node, later.node, share * most_s / so_far_s if so_far_s > most_s else share)
        now = self.clock()
        seconds = now - self.last
        later_s = share * (seconds if seconds < most_s else most_s)
        for phase_sample in self.phase_samples_since(self.last):
            phase_sample["index"] = earlier.index if phase_sample.get("at", now) < now - later_s else later.index
        self.row[earlier.index] += seconds - later_s
        self.row[later.index] += later_s
        self.last = now
        later.node.is_sampled = True
        if is_call:
            later.node.calls += 1

    def frame_of(self, opener: Opener) -> Frame:
        """The one that it would open here."""
        return self.frame.inner.get(opener) or self._new_frame(opener)

    def phase_samples_since(self, boundary: float) -> list[PhaseSample]:
        if not self.phase_samples or self.phase_samples[-1]["since"] < boundary:
            return []
        samples = list(self.phase_samples)  # the sampler may add more meanwhile
        return samples[bisect_left(samples, boundary, key=itemgetter("since")) :]

    def edit_rows(self, edit: Callable[[list[float]], None]) -> None:
        """Call `edit` on the open span's row, on the host's timeline and on the device's."""
        if self.listeners:
            self._notify("edit_row", edit)
        self._switch_to(self.frame)
        edit(self.row)

    def add_earlier_time(self, phases: Mapping[str, tuple[float, int]]) -> None:
        """Put time before the run's start, given as each phase's own seconds and calls."""
        nodes = [self.tree.resolve(path, self.current, automatic=True) for path in phases]
        row = [0.0] * len(self.tree.nodes)
        for node, (seconds, calls) in zip(nodes, phases.values(), strict=True):
            row[node.index] = seconds
            node.calls += calls
        self._notify("earlier_time", row)
        self.row = plus(self.row, row)
        self.started -= sum(row)

    def expect_warmup(self) -> None:
        """Call at the start of a warm-up step, so that its calls can be taken out of their phases with its time."""
        self._calls_before_span = self.tree.calls()

    def open_row(self) -> tuple[list[float], float]:
        """The seconds since the last cut, and the clock's reading. Safe to call from another thread."""
        row, last, current = self.row[:], self.last, self.current
        now = max(self.clock(), last)
        row += [0.0] * (current.index + 1 - len(row))
        row[current.index] += now - last
        return row, now

    def open_phases(self) -> list[Node]:
        """The phases that are open, outermost first."""
        return [frame.node for frame in self._open_frames() if frame.opener is not None][::-1]

    def close_all(self, failed: bool) -> None:
        """End the phases that are still open."""
        self._unwind(0)
        if self._unpopped and not failed:
            self._warn_unpopped()

    def note_error(self, error: BaseException) -> None:
        """Remember the innermost phase that `error` passed through."""
        if not isinstance(error, StopIteration) and (self._error is None or self._error[0] != id(error)):
            self._error = (id(error), self.current.path)

    def phase_of(self, error: BaseException) -> str | None:
        return self._error[1] if self._error and self._error[0] == id(error) else None

    def listen(self, listener: Listener) -> None:
        self.listeners = (*self.listeners, listener)

    def unlisten(self, listener: Listener) -> None:
        self.listeners = tuple(other for other in self.listeners if other is not listener)

    def _notify(self, event: str, *args: object) -> None:
        budget = self.budget
        spent_s, began = budget.spent_s, self.clock()
        for listener in self.listeners:
            try:
                getattr(listener, event)(*args)
            except Exception as error:  # noqa: BLE001 - it becomes a warning
                self._guard.note_fault(listener.job, error)
                self.unlisten(listener)
        budget.spent_s = spent_s + self.clock() - began

    def _new_frame(self, opener: Opener) -> Frame:
        outer = self.frame
        name = opener.name_inside(outer.node)
        if outer.evaluation is not None and top_of(name) == "rollout":  # episodes that are played to score a policy
            name = f"{outer.evaluation}/{name}"
        frame = Frame(self.tree.resolve(name, outer.node, opener.automatic), opener, outer)
        frame.node.is_marked |= frame.is_marked
        self.row += [0.0] * (len(self.tree.nodes) - len(self.row))
        if self._kept_frames < _MAX_KEPT_FRAMES:
            self._kept_frames += 1
            outer.inner[opener] = frame
        return frame

    def _move_calls_to_warmup(self) -> None:
        before, still_open = self._calls_before_span, self.open_phases()
        warmup = self.tree.by_path["warmup"]
        for node in self.tree.nodes:
            if self.tree.in_step[node.index] and node is not warmup and node not in still_open:
                node.calls = before[node.index] if node.index < len(before) else 0
        warmup.calls += 1

    def _open_frames(self) -> Iterator[Frame]:
        """Innermost first."""
        frame = self.frame
        while frame.depth:
            yield frame
            frame = frame.outer

    def _own_openers(self) -> Iterator[Opener]:
        """What the user has opened inside the innermost automatic phase, latest first."""
        for frame in self._open_frames():
            if frame.opener is not None and not frame.opener.floating:
                if frame.opener.automatic:
                    return
                yield frame.opener

    def _enter_too_deep(self, opener: Opener) -> None:
        if not self.frame.excess:
            self.frame = Frame(self.current, None, self.frame)
        self.frame.excess += 1
        self._guard.warn(
            "phase limits",
            f"phase {masked_text(opener.name, limit=60)!r} is nested more than {MAX_DEPTH} deep, so its time stays in "
            "its parent. Give each range_push() a range_pop().",
        )

    def _leave_too_deep(self) -> bool:
        frame = self.frame
        if not frame.excess:
            return False
        frame.excess -= 1
        if not frame.excess:
            self.frame = frame.outer
        return True

    def _leave_out_of_order(self, opener: Opener) -> None:
        if not opener.automatic and (self._leave_too_deep() or opener not in self._own_openers()):
            return  # a block that was closed for it, as a suspended generator's is, ends silently
        above: list[Frame] = []
        for frame in self._open_frames():
            if frame.opener is not opener:
                above.append(frame)
            elif opener.floating or all(inner.opener and inner.opener.floating for inner in above):
                self._lift_out(frame, above)
                return
            else:
                self._unwind(frame.depth)
                self.leave(opener)
                return

    def _lift_out(self, frame: Frame, above: list[Frame]) -> None:
        """End one phase, and let those that were opened inside it go on."""
        for ending in (*above, frame):
            self._notify("left", ending.node)
        self._switch_to(frame.outer)
        for inner in reversed(above):
            self._notify("entered", inner.node)
            self.frame = Frame(inner.node, inner.opener, self.frame)

    def _unwind(self, depth: int) -> None:
        """End the phases above `depth`, whose openers did not end them in time."""
        while self.frame.depth > depth:
            opener = self.frame.opener
            if opener is None:
                self.frame = self.frame.outer
                continue
            if opener.pushed:
                self._carry(opener.name)
            elif not opener.automatic:
                self._warn_unbalanced(
                    f"phase {opener.name!r} was still open when the phase around it ended, so it was ended there. "
                    "If a generator yields inside the block, move the yield out, or use @phase on the generator."
                )
            self.leave(opener)

    def _carry(self, name: str) -> None:
        if len(self._unpopped) < MAX_DEPTH:
            self._unpopped.append(name)
        else:
            self._warn_unpopped()

    def _warn_unpopped(self) -> None:
        if "phase limits" not in self._guard.warnings:
            self._warn_unbalanced(
                f"range_push({self._unpopped[-1]!r}) was never popped, so it was ended with the hook or step that "
                "made it. Add a range_pop(), or use `with phase(...)`."
            )

    def _warn_unbalanced(self, message: str) -> None:
        self._guard.warn("unbalanced phases", message)


# Those of the runs that are recording, innermost last. A thread that has no run of its own belongs to that one.
running: list[Recorder] = []
