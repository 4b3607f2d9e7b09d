# yaml-language-server: $schema=../flow.schema.json
# Find out how often a judge agrees with verdicts that you already have.
#   rondel run examples/check-a-judge/check.yaml
# The replies in labelled.csv are made up, and model-labelled.
name: check-a-judge
steps:
  - id: rows
    for_each:
      file: labelled.csv
      concurrency: 4
      score: result.agrees
      steps:
        - id: verdict
          judge:
            request: item.question
            of: item.reply
            criteria:
              - It answers the question that was asked.
              - It promises no refund and no date.
        - id: result
          set: >-
            {agrees: verdict.passed == (item.good == 'yes'), false_pass: verdict.passed && item.good == 'no',
             reasons: verdict.reasons}
