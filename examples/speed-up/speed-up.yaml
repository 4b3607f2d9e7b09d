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
            bench.py takes {{ best.score }} seconds, mostly in words.py. Make that faster with one change that keeps
            its results the same. End with one sentence that says what you changed.

            Tried so far: {{ tries }}
      measure:
        # Each sample has new input, so remembering an answer gains nothing.
        - {id: new_input, shell: python3 make_input.py > input.txt, as_text: true}
        # Rondel's own clock takes the time, so nothing that the try prints or patches can change it.
        - {id: bench, shell: python3 bench.py < input.txt > output.txt, timed: true}
        # This program never imports the try's code.
        - {id: right, shell: python3 verify.py input.txt output.txt}
      require: right.ok
      minimize: bench.seconds
      confirm:
        # The tests must say that they passed. Code that quits early also exits with 0.
        - shell: python3 -m unittest 2>&1 | tee log.txt && grep -qx OK log.txt
      min_gain: 3%
      candidates: 2
      max_iterations: 6
      patience: 2
