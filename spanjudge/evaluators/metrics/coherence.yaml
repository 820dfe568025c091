name: coherence
description: Whether the answer hangs together and can be followed.
optimization_direction: maximize
messages:
  - role: user
    content: |-
      Decide whether a text is coherent.

      <output>
      {{output}}
      </output>

      - "coherent": a reader can follow it. Its statements agree with each other and come in a sensible order. It may be
        very short, a list, code or structured data.
      - "incoherent": it contradicts itself, jumps between unconnected ideas, loops, is garbled, or is empty.

      Do not judge whether it is true, and overlook small slips of spelling or grammar.
choices:
  coherent: 1
  incoherent: 0
inputs:
  output: The application's answer.
