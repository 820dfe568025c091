name: conciseness
description: Whether the answer is no longer than the request needs.
optimization_direction: maximize
messages:
  - role: user
    content: |-
      Decide whether an answer is concise for the request that it was given for.

      <input>
      {{input}}
      </input>

      <output>
      {{output}}
      </output>

      - "concise": nearly every sentence serves the request. A long answer is concise if the request calls for that much,
        and a brief courtesy is fine.
      - "verbose": a good part could go with no loss: repetition, restating the question, piled-up caveats, talk about the
        answer itself, or detail that nobody asked for.

      Do not judge whether the answer is true or complete.
choices:
  concise: 1
  verbose: 0
inputs:
  input: What the user asked.
  output: The application's answer.
