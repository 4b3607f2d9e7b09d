# yaml-language-server: $schema=../flow.schema.json
# Improve a prompt against a set of cases, then score it on cases that the proposer never saw.
#   rondel run examples/better-prompt/better-prompt.yaml --max-usd 1
name: better-prompt
inputs:
  instructions: Route this message to billing, delivery or account.
steps:
  - id: tuned
    optimize:
      start: instructions
      propose:
        - id: rewrite
          prompt: |
            These instructions make a model route support messages. Its whole reply must be the team's name.
            Rewrite them so that more come out right. Give general rules, and reply with the instructions alone.

            Instructions: {{ best.value }}
            Results: {{ best.cases }}
            Tried so far: {{ tries }}
      measure:
        - id: cases
          for_each:
            file: cases.csv
            concurrency: 4
            steps:
              - {id: reply, system: "{{ draft }}", prompt: "{{ item.message }}", max_tokens: 200}
              - &mark
                set: "{message: item.message, wanted: item.team, reply: reply, ok: reply.trim().toLowerCase() == item.team}"
      maximize: mean(cases.map(each => each.ok))
      until: best.score == 1
      candidates: 2
      max_iterations: 4
  - id: held_out
    for_each:
      file: held-out.csv
      concurrency: 4
      steps:
        - {id: reply, system: "{{ tuned.value }}", prompt: "{{ item.message }}", max_tokens: 200}
        - *mark
output: >-
  {instructions: tuned.value, start_score: tuned.start_score, score: tuned.score,
   held_out_score: mean(held_out.map(each => each.ok))}
