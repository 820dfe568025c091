name: correctness
description: Whether the answer is right, by the expected answer if there is one.
optimization_direction: maximize
messages:
  - role: user
    content: |-
      Decide whether an answer to a request is correct.

      <input>
      {{input}}
      </input>

      <output>
      {{output}}
      </output>

      {{#expected}}
      <expected>
      {{expected}}
      </expected>

      The expected answer is the ground truth, even where you would have answered otherwise. If it lists alternatives,
      one is enough. Wording, format, units and extra accurate detail may differ.
      {{/expected}}
      {{^expected}}
      There is no answer key. Work out the answer yourself first, then compare.
      {{/expected}}
      - "correct": the output answers every part that was asked, with no error of fact, logic or calculation that matters.
      - "incorrect": it has such an error, contradicts itself, leaves out a part that was asked, hedges between
        incompatible answers, or gives no answer.

      Do not judge tone or length.
choices:
  correct: 1
  incorrect: 0
inputs:
  input: What the user asked.
  output: The application's answer.
  expected: The ground truth, if there is one.
