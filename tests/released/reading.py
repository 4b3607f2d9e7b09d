"""Reading a whole run, and comparing it with how an earlier release read it."""


def everything_about(run):
    parts = {
        "status": [run.status()],
        "transcript": run.transcript(prompts=True),
        "cost": [run.cost()],
        "events": list(run.follow()),
    }
    found = {name: [each.model_dump(mode="json") for each in part] for name, part in parts.items()}
    del found["status"][0]["explanation"]  # Its wording is free to change.
    return found


def as_far_as(then, now):
    """`now`, without the fields that have been added since."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: as_far_as(then[key], now[key]) for key in then if key in now}
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [as_far_as(*pair) for pair in zip(then, now, strict=True)]
    return now
