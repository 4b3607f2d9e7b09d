# yaml-language-server: $schema=flow.schema.json
# Revise an essay until a reviewer scores it 8 or more against a rubric.
#   rondel run examples/essay.yaml @examples/essay.md
name: essay
inputs:
  rubric: |
    - The first paragraph states one clear claim.
    - Each later paragraph supports it with a specific example.
    - No filler: every sentence says something new.
  pass_mark: 8
steps:
  - id: revise
    repeat:
      max_iterations: 4
      until: review.score >= pass_mark
      score: review.score
      keep: draft
      steps:
        - id: draft
          system: You are a careful editor. Reply with the revised essay only, in under 250 words.
          max_tokens: 1500
          # It builds on the best draft so far, so one bad revision does not drag down the rest.
          prompt: |
            Revise this essay to meet the rubric.

            Rubric:
            {{ rubric }}
            Essay:
            {{ best.draft or input }}
            {% if best %}
            A reviewer asked for this: {{ best.review.advice }}
            {% endif %}
        - id: review
          system: You are a strict reviewer.
          prompt: |
            Score this essay from 1 to 10 against the rubric, and give the one change that would help most.

            Rubric:
            {{ rubric }}
            Essay:
            {{ draft }}
          schema:
            advice: {type: string, maxLength: 400}
            score: {type: integer, minimum: 1, maximum: 10}
