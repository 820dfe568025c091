name: resolution
description: Whether the user's request was resolved by the end of the conversation.
optimization_direction: maximize
messages:
  - role: user
    content: |-
      Decide whether a user got what they came for by the end of a conversation with an assistant.

      <conversation>
      {{conversation}}
      </conversation>

      Work out what the user wanted, including anything that they added or withdrew along the way.
      - "resolved": each request that still stood was answered or carried out. Early missteps do not matter if they were put
        right, and the user need not say thanks.
      - "unresolved": a request was ignored, refused, only promised or handed to someone else, the assistant is still waiting
        for details, or the user gave up or says that the problem remains.

      Do not judge politeness.
choices:
  resolved: 1
  unresolved: 0
inputs:
  conversation: The messages in order, each with its role.
