name: tool_selection
description: Whether the right tools were chosen for the request, or rightly none.
optimization_direction: maximize
messages:
  - role: user
    content: |-
      Decide whether an assistant chose the right tools for its next step.

      <input>
      {{input}}
      </input>

      <available_tools>
      {{available_tools}}
      </available_tools>

      {{#tool_calls}}
      <tool_calls>
      {{tool_calls}}
      </tool_calls>
      {{/tool_calls}}
      {{^tool_calls}}
      The assistant called no tool.
      {{/tool_calls}}

      - "correct": each tool called is on offer and suits the request, and none that is needed now is left out. A sensible
        first step of a longer task is correct. Calling nothing is correct when no tool fits or none is needed.
      - "incorrect": a tool is not on offer, does not suit the request, is needless, or does something drastic that was not
        asked for; or a tool that the request plainly needs was not called.

      Judge only the choice of tools. Ignore their arguments, even if those are missing or mistaken.
choices:
  correct: 1
  incorrect: 0
inputs:
  input: What the user asked.
  available_tools: The tools on offer, with their descriptions and parameters.
  tool_calls: {description: The calls that were made. Empty if there were none., may_be_empty: true}
