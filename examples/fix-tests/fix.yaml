# yaml-language-server: $schema=../flow.schema.json
# Edit a project until its tests pass, with a git commit for each try. It changes files, so use a copy:
#   cp -r examples/fix-tests/project /tmp/project && git -C /tmp/project init
#   rondel run examples/fix-tests/fix.yaml --var folder=/tmp/project
name: fix-tests
inputs:
  folder:
steps:
  - id: tests
    shell: &run_tests python -B -m pytest -q -p no:cacheprovider
    cwd: "{{ folder }}"
    timeout: 10m
  - id: start
    shell: &commit |
      test -d .git && git add -A &&
        git -c user.name=Rondel -c user.email=rondel@localhost commit -q --allow-empty -F -
    as_text: true
    stdin: Before the repair
    cwd: "{{ folder }}"
  - id: repair
    when: not tests.ok
    repeat:
      max_iterations: 5
      until: tests.ok
      keep: change
      steps:
        - id: change
          tools: [list_files, read_file, edit_file, write_file]
          workspace: "{{ folder }}"
          prompt: |
            The tests of this project fail. Find the cause and fix the code; leave the tests as they are.
            End with one sentence that says what you changed.

            {{ tests.stdout }}
        - id: commit
          shell: *commit
          as_text: true
          stdin: "Try {{ iteration }}: {{ change }}"
          cwd: "{{ folder }}"
        - id: tests
          shell: *run_tests
          cwd: "{{ folder }}"
          timeout: 10m
