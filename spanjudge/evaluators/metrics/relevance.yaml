name: relevance
description: Whether the answer addresses what was asked.
optimization_direction: maximize
messages:
  - role: user
    content: |-
      Decide whether an answer addresses the request that it was given for.

      <input>
      {{input}}
      </input>

      <output>
      {{output}}
      </output>

      - "relevant": the output takes up what was asked. A partial answer, a pertinent question in return, or a reason why
        this request cannot be met all count.
      - "irrelevant": it is about something else, answers another question, is empty, or is so generic that it would fit any
        request.

      Do not judge whether the answer is true.
choices:
  relevant: 1
  irrelevant: 0
inputs:
  input: What the user asked.
  output: The application's answer.
