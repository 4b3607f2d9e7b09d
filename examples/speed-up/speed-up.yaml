# yaml-language-server: $schema=../flow.schema.json
# Make a small Python project faster. Its files stay as they are, and the result is a git branch.
#   rondel run examples/speed-up/speed-up.yaml --max-usd 1
name: speed-up
inputs:
  folder: examples/speed-up/project
steps:
  - id: faster
    optimize:
      repo: "{{ folder }}"
      only: [words.py]
      propose:
        - id: change
          tools: [read_file, search_files, edit_file, write_file]
          prompt: |
            commonest() in words.py takes {{ best.score }} ms in bench.py. Make it faster with one change that keeps
            its results the same. End with one sentence that says what you changed.

            Tried so far: {{ tries }}
      measure:
        - {id: tests, shell: python3 check.py}
        - {id: bench, shell: python3 bench.py, json: true}
      require: tests.ok
      minimize: bench.ms
      samples: 5
      min_gain: 3%
      candidates: 2
      max_iterations: 6
      patience: 2
