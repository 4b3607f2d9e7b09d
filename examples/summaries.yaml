# yaml-language-server: $schema=flow.schema.json
# A summary and a title for each document in a folder.
#   rondel run examples/summaries.yaml --var folder=docs --limit 10
name: summaries
inputs:
  folder: .
steps:
  - id: documents
    for_each:
      files: "{{ folder }}/**/*.md"
      concurrency: 8
      steps:
        - id: summary
          prompt: "Sum this document up in three sentences.\n\n{{ item.text }}"
          max_tokens: 2000
        - id: title
          prompt: "Give this summary a title of at most eight words.\n\n{{ summary }}"
          max_tokens: 1000
        - id: result
          set: "{title: title, summary: summary}"
    on_error: continue
