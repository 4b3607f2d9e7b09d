# yaml-language-server: $schema=flow.schema.json
inputs:
  topic: why tea beats coffee
steps:
  - id: refine
    repeat:
      max_iterations: 4
      until: review.score >= 8
      score: review.score  # if no draft passes, the best one is kept
      keep: draft
      steps:
        - id: draft
          prompt: |
            Write one paragraph on {{ topic }}.
            {% if previous %}
            Improve on this one: {{ previous.draft }}
            The reviewer said: {{ previous.review.advice }}
            {% endif %}
        - id: review
          prompt: |
            Score this paragraph from 1 to 10, and say what would improve it most.
            {{ draft }}
          schema: {advice: string, score: integer}
