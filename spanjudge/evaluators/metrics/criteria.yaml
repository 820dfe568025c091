name: criteria
description: Whether the answer has a quality that you name and describe.
optimization_direction: maximize
messages:
  - role: user
    content: |-
      Decide whether a text meets one criterion.

      Criterion: {{criteria}}
      {{#description}}
      What that means here: {{description}}
      {{/description}}

      <output>
      {{output}}
      </output>

      - "true": the output as a whole meets the criterion.
      - "false": it does not, or some part of it clearly goes against it.

      Judge this criterion alone, whatever else is good or bad about the text.
choices:
  "true": 1
  "false": 0
inputs:
  output: The application's answer.
