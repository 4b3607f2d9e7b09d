name: demo
model: scripted/demo  # Canned replies at pretend prices. Name a real model to use your key.
inputs:
  product: a kettle that boils one cup
steps:
  - id: refine
    repeat:
      max_iterations: 5
      until: review.score >= 8
      score: review.score
      keep: draft
      steps:
        - id: draft
          prompt: |
            Write a short tagline for {{ product }}.
            {% if previous %}Your last was "{{ previous.draft }}". The editor said: {{ previous.review.advice }}{% endif %}
        - id: review
          prompt: Score the tagline "{{ draft }}" from 1 to 10, and say what would improve it.
          schema: {score: integer, advice: string}
