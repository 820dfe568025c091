name: tool_invocation
description: Whether tools were called with the right arguments.
optimization_direction: maximize
messages:
  - role: user
    content: |-
      Decide whether an assistant gave the right arguments to the tools that it called.

      <input>
      {{input}}
      </input>

      <available_tools>
      {{available_tools}}
      </available_tools>

      <tool_calls>
      {{tool_calls}}
      </tool_calls>

      Check each call against its tool's parameters, and then against the input.
      - "correct": in every call the required parameters are there, names, types and allowed values fit the definition, and
        each value is given in the input, follows from it, or is a reasonable default. Optional parameters may be left out
        unless the input asks for them.
      - "incorrect": some call is malformed, lacks a required parameter, has one that is not defined, has a value that is
        invented or differs from the input, or passes on sensitive data that the tool does not need.

      Judge only the arguments. Do not judge whether another tool would have been better.
choices:
  correct: 1
  incorrect: 0
inputs:
  input: What the user asked.
  available_tools: The tools on offer, with their descriptions and parameters.
  tool_calls: The calls that were made, with their arguments.
