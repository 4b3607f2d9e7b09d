# yaml-language-server: $schema=flow.schema.json
# Sort support tickets, and score each answer against the column that holds the right one.
#   rondel run examples/triage.yaml
name: triage
inputs:
  file: tickets.csv
  guidance: Choose the team that should handle it.
steps:
  - id: rows
    for_each:
      file: "{{ file }}"
      concurrency: 8
      score: "sorted.team == item.team ? 1 : 0"
      steps:
        - id: sorted
          prompt: "{{ guidance }} The ticket: {{ item.text }}"
          schema: {team: [billing, delivery, returns]}
