# yaml-language-server: $schema=flow.schema.json
# A planner and a sceptic argue until the sceptic agrees; then the plan is written up.
#   rondel run examples/plan.yaml "Move a 12-person office across town with at most one day of downtime"
name: plan
steps:
  - id: debate
    talk:
      instructions: Settle on one plan that could start tomorrow. Keep each turn under 120 words.
      max_tokens: 1000
      parties:
        - name: planner
          instructions: Propose the plan. When the sceptic finds a fault, give the whole plan again with it fixed.
        - name: sceptic
          instructions: Name the plan's biggest risk. If no serious risk is left, reply with just AGREED.
      max_rounds: 3
      until: {marker: AGREED}
  - id: checklist
    max_tokens: 1000
    prompt: |
      Turn this discussion into a numbered checklist of at most eight steps.
      {% if not debate.stopped %}The two did not agree, so end with the open question.{% endif %}
      {% for turn in debate.transcript %}
      {{ ["Planner", "Sceptic"][turn.party] }}: {{ turn.text }}
      {% endfor %}
