# yaml-language-server: $schema=flow.schema.json
# Write a reply to each review in a CSV, and revise it until a judge passes it.
#   rondel run examples/replies.yaml --limit 2
name: replies
inputs:
  file: reviews.csv
steps:
  - id: rows
    on_error: continue
    for_each:
      file: "{{ file }}"
      concurrency: 16
      steps:
        - id: refine
          repeat:
            max_iterations: 3
            budget: {usd: 0.02}  # for one row
            until:
              judge:
                criteria: [Answers each point in the review., Promises no refund or date., Is under 80 words.]
            steps:
              - id: reply
                prompt: |
                  Write the shop's reply to this review of the {{ item.product }}: {{ item.review }}
                  {% if previous %}
                  Your last reply: {{ previous.reply }}
                  What was wrong with it: {{ feedback }}
                  {% endif %}
