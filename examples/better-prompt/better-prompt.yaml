# yaml-language-server: $schema=../flow.schema.json
# Improve a prompt on labelled cases. The gain is measured on cases that the proposer never saw.
#   rondel run examples/better-prompt/better-prompt.yaml --max-usd 1
# The messages in cases.csv are made up, and model-labelled.
name: better-prompt
inputs:
  instructions: Route this message to billing, delivery or account.
steps:
  - id: tuned
    optimize:
      start: instructions
      cases: cases.csv
      concurrency: 4
      propose:
        - id: rewrite
          prompt: |
            These instructions make a model route support messages. Its whole reply must be the team's name.
            Rewrite them so that more come out right. Give general rules, and reply with the instructions alone.

            Instructions: {{ best.value }}
            They got these wrong: {{ failures }}
            Tried so far: {{ tries }}
      measure:
        - {id: reply, system: "{{ draft }}", prompt: "{{ case.message }}", max_tokens: 200}
      maximize: reply.trim().toLowerCase() == case.team
      until: best.score == 1
      candidates: 2
      max_iterations: 4
