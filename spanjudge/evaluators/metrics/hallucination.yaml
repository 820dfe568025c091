name: hallucination
description: Whether the answer claims anything that its reference does not support.
optimization_direction: minimize
messages:
  - role: user
    content: |-
      Decide whether an answer stays within its reference material.

      <input>
      {{input}}
      </input>

      <reference>
      {{reference}}
      </reference>

      <output>
      {{output}}
      </output>

      List to yourself the factual claims in the output, and look for each in the reference and the input.
      - "factual": every claim is stated there or follows from them directly. Paraphrase, summary, simple arithmetic,
        courtesies and saying that the information is not available are all fine.
      - "hallucinated": at least one claim contradicts the reference or has no support in it. Watch names, numbers, dates,
        conditions, and actions said to have been taken. A claim that may be true in the world but is not supported counts.

      Do not judge style, completeness, or whether the answer is helpful.
choices:
  factual: 0
  hallucinated: 1
inputs:
  input: What the user asked.
  reference: The documents and tool results that the answer should rest on.
  output: The application's answer.
