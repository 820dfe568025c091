name: user_frustration
description: Whether the user became frustrated with the assistant at any point.
optimization_direction: minimize
messages:
  - role: user
    content: |-
      Decide whether a user became frustrated with an assistant.

      <conversation>
      {{conversation}}
      </conversation>

      Go by the user's own messages, in whatever language.
      - "frustrated": at some point the user shows annoyance with the assistant or with how the conversation is going, by
        complaint, sarcasm, weary politeness, exasperated repetition, or giving up on it. This counts even if the
        assistant was right, or put things right later.
      - "calm": nothing shows that. Plain corrections, a terse or loud style, anger at something else, quoted text and an
        ordinary request for a person are not frustration.

      Do not infer frustration from a poor answer or from the assistant's apologies.
choices:
  frustrated: 1
  calm: 0
inputs:
  conversation: The messages in order, each with its role.
