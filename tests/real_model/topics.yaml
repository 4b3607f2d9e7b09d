steps:
  - id: tuned
    optimize:
      start: input
      cases: topics.jsonl
      max_iterations: 100
      propose:
        - max_tokens: 120
          prompt: "Instructions: {{ best.value }}\nThey failed on: {{ failures }}\nWrite better instructions."
      measure:
        - {id: reply, system: "{{ draft }}", prompt: "{{ case.text }}", temperature: 0, max_tokens: 8}
      maximize: "['banking', 'travel', 'food'].filter(each => reply.toLowerCase().includes(each)).join() == case.topic"
