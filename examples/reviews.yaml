# yaml-language-server: $schema=flow.schema.json
# Summarise each row of a CSV, four at a time. A row that fails gives null, and the rest go on.
#   rondel run examples/reviews.yaml
#   rondel run examples/reviews.yaml --var file=your-reviews.csv
name: reviews
inputs:
  file: reviews.csv
steps:
  - id: rows
    on_error: continue
    for_each:
      file: "{{ file }}"
      concurrency: 4
      steps:
        - id: summary
          prompt: |
            Summarise this review of the {{ item.product }} in one sentence, and say how the customer feels.

            {{ item.review }}
          schema:
            summary: string
            feeling: [pleased, mixed, unhappy]
        - id: row
          set: "{product: item.product, summary: summary.summary, feeling: summary.feeling}"
