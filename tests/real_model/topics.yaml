steps:
  - id: tuned
    optimize:
      start: input
      cases: topics.jsonl
      max_iterations: 100
      propose:
        - max_tokens: 60
          prompt: |
            A model was told "{{ best.value }}" It got these wrong: {{ failures[:2] }}
            Write a clearer instruction, which asks for one word: banking, travel or food.
      measure:
        - {id: reply, system: "{{ draft }}", prompt: "{{ case.text }}", temperature: 0, max_tokens: 8}
      maximize: "['banking', 'travel', 'food'].filter(each => reply.toLowerCase().includes(each)).join() == case.topic"
