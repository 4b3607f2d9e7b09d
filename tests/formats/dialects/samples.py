"""One file of each dialect, shared by the tests and the fuzzer."""

import json

ZEN_UNTIL = """\
nodes:
  - id: polish-note
    type: loop
    max_iterations: 4
    until:
      type: prompt
      prompt: "Good to send? $iteration.output"
    body:
      - id: write-note
        type: prompt
        prompt: |
          Note $iteration on $SUBJECT-related costs of $5 and $ 5, {{ braces }}.
          {{#previous}}
          Fix: $previous.feedback
          {{/previous}}
"""
ZEN_OVER = """\
nodes:
  - id: each-name
    type: loop
    over: $names.output
    on_failure: continue
    concurrency: 2
    body:
      - {id: greet, type: prompt, prompt: Greet $item}
"""
ZEN_BASH = """\
nodes:
  - id: show
    type: bash
    bash: |
      for n in 1; do printf '%s|' $TEXT "in $TEXT" 'in $TEXT' $n "$(printf %s $TEXT)"; done  # it's $UNUSED
      cat <<END
      "$TEXT"
      END
      echo a b | awk '{print $NF}'
  - {id: gate, type: approval, message: "Go on with $show.output?", timeout: 1}
"""
ITERATE = """\
parties: 3
instructions: "Name {payload.thing}, in {braces}.
Be short."
party 1: "You suggest."
party 2: "You object."
max rounds: 2
early stop: path empty · op contains · value "SETTLED"
"""


def step(kind, name, **config):
    return {"type": kind, "name": name, "config": config}


def runtype_loop(*steps, **config):
    check = step(
        "prompt", "Check", userPrompt="Check {{text}}", responseFormat="json", outputVariable="check"
    )
    mend = step(
        "prompt", "Mend", userPrompt="Mend {{text}} by {{check.notes}} in {{round}}", outputVariable="text"
    )
    options = {"until": "check.result === 'ok'", "maxIterations": 3, "iterationVariable": "round"} | config
    return step("loop", "Polish", steps=list(steps) or [check, mend], **options)


RUNTYPE = json.dumps(runtype_loop(), indent=2)
