name: next_step
description: Whether the customer knows what to do after reading the reply.
optimization_direction: maximize
messages:
  - role: user
    content: |-
      Decide whether a support reply leaves the customer knowing what to do next.

      <input>
      {{input}}
      </input>

      <output>
      {{output}}
      </output>

      - "clear": the reply names the next step, or settles the matter so that none is needed.
      - "unclear": the customer would have to write again to learn how to go on.

      Do not judge tone, or whether the reply is true.
choices:
  clear: 1
  unclear: 0
