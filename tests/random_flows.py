"""Random nested flows, and a reference model of how each must end. Nothing here comes from Rondel.

The model follows the manual's section on verdicts. It returns lists of misses from plain recursion, where the
product combines verdicts as steps end, so the two are unlikely to be wrong in the same way.
"""

import random
from dataclasses import dataclass, field

SHORT = ("max_iterations", "stalled", "failed")


def luck(key):
    """What the model answers to a prompt: None for an error, or else whether it is good and its score."""
    chance = random.Random(key)
    return None if chance.random() < 0.07 else {"ok": chance.random() < 0.55, "score": chance.randint(1, 4)}


@dataclass
class Step:
    kind: str
    id: str
    place: int
    body: list = field(default_factory=list)
    goes_on: bool = False
    count: int = 0
    has_until: bool = False
    is_scored: bool = False
    collects: bool = False
    mends: "Step | None" = None
    only_after_miss_of: "Step | None" = None

    def inside(self):
        return [self, *(each for step in self.body for each in step.inside())]


class Maker:
    def __init__(self, seed):
        self.chance, self.made = random.Random(seed), 0

    def sequence(self, depth, in_optimize=False):
        steps = []
        for _ in range(self.chance.randint(1, 3 if depth == 0 else 2)):
            steps.append(self.step(depth, [each for each in steps if each.kind == "repeat"], in_optimize))
        return steps

    def new(self, kind):
        self.made += 1
        return Step(kind, f"s{self.made}", self.made)

    def step(self, depth, earlier, in_optimize):
        chance = self.chance
        kinds = (
            ["repeat"] * 4 + ["for_each"] * 2 + ["if", "parallel", "ask"] + ["optimize"] * (not in_optimize)
        )
        step = self.new(chance.choice(kinds) if depth < 2 else chance.choice(["ask", "repeat"]))
        step.goes_on, step.count = chance.random() < 0.7, chance.randint(1, 2) + (step.kind == "for_each")
        if step.kind == "ask":
            return step
        has_more = depth < 2 and (step.kind in ("for_each", "if") or chance.random() < 0.4)
        if step.kind == "parallel":
            step.body = [self.step(depth + 1, [], in_optimize) for _ in range(2)]
        elif has_more:
            step.body = self.sequence(depth + 1, in_optimize or step.kind == "optimize")
        if step.kind in ("repeat", "optimize"):
            step.body.append(self.new("ask"))
            step.has_until, step.is_scored = chance.random() < 0.8, chance.random() < 0.5
            step.collects = step.kind == "repeat" and chance.random() < 0.15
            if earlier and step.has_until and chance.random() < 0.5:
                step.mends = chance.choice(earlier)
        if earlier and step.kind in ("repeat", "if") and chance.random() < 0.4:
            step.only_after_miss_of = chance.choice(earlier)
        return step


def written(steps, seed, counters=()):
    """As the steps of a flow file."""
    return [_written(step, seed, counters) for step in steps]


def _written(step, seed, counters):
    common = {"id": step.id, "on_error": "continue" if step.goes_on else "fail"}
    test = step.only_after_miss_of and f"loops.{step.only_after_miss_of.id}.stop_reason == 'max_iterations'"
    if step.kind == "ask":
        key = " ".join([str(seed), step.id, *(f"{{{{ {name} }}}}" for name in counters)])
        return common | {"prompt": key, "json": True}
    if step.kind == "if":
        return common | {"if": test or "true", "then": written(step.body, seed, counters)}
    if step.kind == "parallel":
        return {"id": step.id, "parallel": written(step.body, seed, counters), "partial": step.goes_on}
    counter = f"n_{step.id}"
    loop, body = (
        {"mends": step.mends.id} if step.mends else {},
        written(step.body, seed, (*counters, counter)),
    )
    last = step.body[-1].id
    if step.kind == "for_each":
        return common | {"for_each": {"over": list(range(step.count)), "item_as": counter, "steps": body}}
    if step.kind == "optimize":
        body = [
            {"id": counter, "set": "iteration - 1"},
            *body,
            {"id": f"try_{step.id}", "set": f"[{last}, {counter}]"},
        ]
        loop |= {"start": "[{ok: false, score: 0}]", "propose": body, "max_iterations": step.count}
        loop |= {"measure": [{"id": f"of_{step.id}", "set": "draft[0]"}], "maximize": f"of_{step.id}.score"}
        return {"id": step.id, "optimize": loop | ({"require": f"of_{step.id}.ok"} if step.has_until else {})}
    loop |= {"until": f"{last}.ok", "max_iterations": step.count} if step.has_until else {"times": step.count}
    loop |= {"score": f"{last}.score"} if step.is_scored else {}
    loop |= {"steps": body, "index_as": counter, "collect": step.collects}
    return common | {"repeat": loop} | ({"when": test} if test else {})


class StepFailedError(Exception):
    pass


@dataclass
class Work:
    """How a run, an item or an iteration has gone so far. A miss is (its loop's place, reason, is in a list)."""

    misses: list = field(default_factory=list)
    checked: bool = False
    ending: str = "finished"
    endings: dict = field(default_factory=dict)
    value: object = None
    is_null_from_failure: bool = False

    def take(self, other, as_list=False):
        self.misses += [(place, reason, in_list or as_list) for place, reason, in_list in other.misses]
        self.checked |= other.checked

    def give(self, value):
        self.value, self.is_null_from_failure = value, self.is_null_from_failure and value is None

    @property
    def first_reason(self):
        return min(self.misses, key=lambda miss: miss[0])[1] if self.misses else None


class Model:
    def __init__(self, seed):
        self.seed, self.batches = seed, {}

    def run(self, steps):
        """The verdict, the stop reason and the exit status. `batches` then has the item counts."""
        work = Work()
        try:
            self.sequence(steps, work, ())
        except StepFailedError:
            return "failed", "failed", 1
        if not work.misses:
            return "passed" if work.checked else "done", work.ending, 0
        own = sorted(
            (place, reason) for place, reason, in_list in work.misses if not in_list and reason != "failed"
        )
        return "not_passed", own[0][1] if own else "finished", 3

    def sequence(self, steps, work, at, because_of=()):
        for step in steps:
            trigger = step.only_after_miss_of
            if trigger and work.endings.get(trigger.id) != "max_iterations":
                if step.kind == "if":
                    work.value = None
                continue
            if step.kind in ("ask", "if"):
                self.plain(step, work, at, (*because_of, trigger))
            else:
                getattr(self, step.kind)(step, work, at, (*because_of, trigger))

    def plain(self, step, work, at, because_of):
        before = list(work.misses), work.checked, work.ending
        try:
            if step.kind == "if":
                self.sequence(step.body, work, at, because_of)
            elif (answer := luck(" ".join(map(str, (self.seed, step.id, *at))))) is None:
                raise StepFailedError
            else:
                work.give(answer)
        except StepFailedError:
            if not step.goes_on:
                raise
            work.misses, work.checked, work.ending = before
            self.pass_over(step, work)
            work.value, work.is_null_from_failure = None, True

    def pass_over(self, step, work):
        work.misses += [
            (each.place, "failed", False)
            for each in step.inside()
            if each.has_until or each.kind == "for_each"
        ]
        work.checked |= any(each.has_until for each in step.inside())

    def parallel(self, step, work, at, because_of):
        failed = []
        for branch in step.body:
            before = list(work.misses), work.checked, work.ending
            try:
                self.sequence([branch], work, at, because_of)
            except StepFailedError:
                work.misses, work.checked, work.ending = before
                failed.append(branch)
        if failed and (not step.goes_on or len(failed) == len(step.body)):
            raise StepFailedError
        for branch in failed:
            self.pass_over(branch, work)
        work.give({})

    def for_each(self, step, work, at, because_of):
        own, counts = Work(), {"passed": 0, "failed": 0, "checked": 0}
        for number in range(step.count):
            item = Work()
            try:
                self.sequence(step.body, item, (*at, number))
            except StepFailedError:
                if not step.goes_on:
                    raise
                item.value, item.is_null_from_failure = None, True
            if item.value is None and item.is_null_from_failure:
                item = Work([(step.place, "failed", False)])
            own.take(item, as_list=True)
            counts["failed" if item.misses else "passed"] += 1
            counts["checked"] += item.checked
        if not at:
            self.batches[step.id] = counts
        self.end(step, work, own, "finished", [], because_of)

    def repeat(self, step, work, at, because_of):
        own, kept, reason = Work(), None, "max_iterations" if step.has_until else "finished"
        for number in range(step.count):
            iteration = Work()
            try:
                self.sequence(step.body, iteration, (*at, number))
            except StepFailedError:
                if not step.goes_on:
                    raise
                own.misses += [(step.place, "failed", True)] * step.collects
                continue
            if step.collects:
                own.take(iteration, as_list=True)
            has_passed = step.has_until and iteration.value["ok"]
            if has_passed or not kept or not step.is_scored or iteration.value["score"] > kept.value["score"]:
                kept = iteration
            if has_passed:
                reason = "passed"
                break
        if kept and not step.collects:
            own.take(kept)
        if not kept and reason == "finished":
            own.misses.append((step.place, "failed", False))
        self.end(step, work, own, reason, [] if step.collects else kept and kept.value, because_of)

    def optimize(self, step, work, at, because_of):
        best, meets, measured = Work(value={"ok": False, "score": 0}), not step.has_until, False
        for number in range(step.count):
            made = Work()
            try:
                self.sequence(step.body, made, (*at, number))
            except StepFailedError:
                continue
            measured = True
            if (made.value["ok"] or not step.has_until) and (
                not meets or made.value["score"] > best.value["score"]
            ):
                best, meets = made, True
        reason = "max_iterations" if not meets else "finished" if measured else "stalled"
        self.end(step, work, Work(best.misses, best.checked), reason, {}, because_of)

    def end(self, step, work, own, reason, value, because_of):
        own.checked |= step.has_until
        if reason in SHORT:
            own.misses.insert(0, (step.place, reason, False))
        if own.checked and not own.misses:
            mended = {each.place for loop in (step.mends, *because_of) if loop for each in loop.inside()}
            work.misses = [miss for miss in work.misses if miss[0] not in mended]
        work.take(own)
        work.ending = work.endings[step.id] = reason
        work.give(value)
