# yaml-language-server: $schema=../flow.schema.json
# Edit a project until its tests pass. The work is done in a private copy, and the result is a branch:
#   cp -r examples/fix-tests/project /tmp/project
#   git -C /tmp/project init && git -C /tmp/project add . && git -C /tmp/project commit -m Start
#   rondel run examples/fix-tests/fix.yaml --var folder=/tmp/project
name: fix-tests
inputs:
  folder:
repo:
  path: "{{ folder }}"
  protect: ["test_*.py"]
steps:
  - id: repair
    repeat:
      max_iterations: 6
      until: tests.ok
      steps:
        - id: change
          when: previous.tests
          tools: [list_files, read_file, edit_file, write_file, run_command]
          prompt: |
            The tests of this project fail. Find the cause and fix the code; leave the tests as they are.
            End with one sentence that says what you changed.

            {{ previous.tests.stdout }}
        - id: tests
          shell: python -m pytest -q
          timeout: 10m
output: change
